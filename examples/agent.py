"""An agent for the official client, which knows nothing of training. It asks for a sum in two stages."""

import re
from typing import Any

from openai import OpenAI


def two_stages(row: dict[str, Any], base_url: str, api_key: str) -> float:
    client, messages, reward = OpenAI(base_url=base_url, api_key=api_key), list(row["prompt"]), 0.0
    for wanted in (int(row["answer"]), int(row["answer"]) + 1):
        reply = client.chat.completions.create(model="policy", messages=messages, max_tokens=12).choices[0].message
        reward += (re.findall(r"\d+", reply.content)[-1:] == [str(wanted)]) / 2
        messages += [reply, {"role": "user", "content": "And what is that plus 1?"}]
    return reward
