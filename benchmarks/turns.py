"""The task of `agents.py`, as an environment."""

from typing import Any

TURNS, ANSWER = 4, {"role": "user", "content": " ".join(f"w{i}" for i in range(100, 132))}


class Turns:
    def __init__(self, row: dict[str, Any]) -> None:
        self.left = TURNS

    def step(self, message: dict[str, Any]) -> tuple[list[dict[str, str]], float, bool]:
        self.left -= 1
        return [ANSWER], 0.0, not self.left
