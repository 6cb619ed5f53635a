"""Built-in tasks, whose rows are generated."""

from typing import Any


def addition(validation: bool) -> list[dict[str, Any]]:
    """Sums of two numbers from 1 to 12. A quarter of the pairs is held out, in both orders.

    SFT trains on `chosen`. `rejected` is off by one or two.
    """
    pairs = [(a, b) for a in range(1, 13) for b in range(1, 13)]
    system = {"role": "system", "content": "Be brief."}
    return [
        {
            "prompt": [system, {"role": "user", "content": f"What is {a} plus {b}?"}],
            "answer": str(a + b),
            "chosen": f"{a} plus {b} is {a + b}.",
            "rejected": f"{a} plus {b} is {a + b + (-1) ** a * (1 + b % 2)}.",
        }
        for a, b in pairs
        if ((min(a, b) + 2 * max(a, b)) % 4 == 1) == validation
    ]


TASKS = {"addition": addition}
