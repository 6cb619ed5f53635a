"""Times one task of four turns as an environment and as an agent of the official client, 256 episodes at once.

    .venv/bin/python benchmarks/agents.py [SHAPE [flags for spmd_rl.grpo]]

Prompts are workload A's. A turn has 64 to 320 tokens, the same on both sides, and is answered with 32.
"""

import json
import sys
import tempfile
from pathlib import Path

from run import HERE, Workload, arguments, measure, print_table

TASK, STEPS = Workload(32, 8, 256, 1536), 3
SIDES = {"environment": ("--env.name", "turns.py:Turns"), "agent": ("--env.agent", "turns_agent.py:turns")}
TEMPLATE = "{% for m in messages %}w1 {{ m.content }} w2 {% endfor %}{% if add_generation_prompt %}w1 {% endif %}"


def arguments_for(side: str, shape: str, folder: Path) -> list[str]:
    program, *flags = arguments(TASK, shape, STEPS, folder)
    settings, rows = folder / "words" / "tokenizer_config.json", folder / "prompts.jsonl"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"chat_template": TEMPLATE, "eos_token": "w2"}))
    chats = ([{"role": "user", "content": json.loads(line)["prompt"]}] for line in rows.read_text().splitlines())
    rows.write_text("".join(json.dumps({"prompt": chat}) + "\n" for chat in chats))
    flag, name = SIDES[side]
    return [program, "--turns", *flags, flag, str(HERE / name), "--data.max-prompt-tokens", "320"]


if __name__ == "__main__":
    (shape, *more), results = sys.argv[1:] or ["qwen3-1.7b"], {}
    for side in SIDES:
        with tempfile.TemporaryDirectory() as scratch:
            given = [*arguments_for(side, shape, Path(scratch)), *more]
            results[side] = measure(TASK, given, Path(scratch)) or sys.exit(f"the {side} failed")
    print_table(shape, results)
