"""The task of `agents.py`, written both ways."""

from typing import Any

from openai import OpenAI

TURNS, ANSWER = 4, {"role": "user", "content": " ".join(f"w{i}" for i in range(100, 132))}


class Turns:
    def __init__(self, row: dict[str, Any]) -> None:
        self.left = TURNS

    def step(self, message: dict[str, Any]) -> tuple[list[dict[str, str]], float, bool]:
        self.left -= 1
        return [ANSWER], 0.0, not self.left


def turns(row: dict[str, Any], base_url: str, api_key: str) -> float:
    client, messages = OpenAI(base_url=base_url, api_key=api_key), list(row["prompt"])
    for _ in range(TURNS):
        messages += [client.chat.completions.create(model="policy", messages=messages).choices[0].message, ANSWER]
    return 0.0
