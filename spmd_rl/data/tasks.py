"""Built-in tasks, whose rows are generated."""

import io
import itertools
import random

from spmd_rl.data.fields import Fields

_MOST_CIRCLES = 6
_TRAINING_PICTURES = 24  # few, since a vision tower takes seconds for each on a CPU
_HELD_OUT_PICTURES = 18
_COLOURS = ("red", "blue", "green", "orange", "purple", "black")


def addition(validation: bool) -> list[Fields]:
    """Make the sums of two numbers from 1 to 12. A quarter of the pairs is held out, in both orders.

    SFT trains on `chosen`. `rejected` is off by one or two.
    """
    system = {"role": "system", "content": "Be brief."}
    rows = []
    for a, b in itertools.product(range(1, 13), repeat=2):
        is_held_out = (min(a, b) + 2 * max(a, b)) % 4 == 1
        if is_held_out != validation:
            continue
        error = (-1) ** a * (1 + b % 2)
        rows.append(
            {
                "prompt": [system, {"role": "user", "content": f"What is {a} plus {b}?"}],
                "answer": str(a + b),
                "chosen": f"{a} plus {b} is {a + b}.",
                "rejected": f"{a} plus {b} is {a + b + error}.",
            }
        )
    return rows


def circles(validation: bool) -> list[Fields]:
    """Draw pictures of 1 to 6 circles, to be counted. The held-out ones are drawn from other seeds.

    SFT trains on `chosen`. `rejected` is off by one.
    """
    rows = []
    for number in range(_HELD_OUT_PICTURES if validation else _TRAINING_PICTURES):
        count = 1 + number % _MOST_CIRCLES
        rng = random.Random(f"{'held out' if validation else 'training'} {number}")
        rows.append(
            {
                "prompt": [{"role": "user", "content": "How many circles are there?"}],
                "images": [{"bytes": _draw_circles(count, rng)}],
                "answer": str(count),
                "chosen": str(count),
                "rejected": str(count + 1),
            }
        )
    return rows


def _draw_circles(count: int, rng: random.Random) -> bytes:
    """Return a PNG file. Each circle has a cell of a 3 x 3 grid to itself."""
    from PIL import Image, ImageDraw  # noqa: PLC0415 - only this task needs it

    image = Image.new("RGB", (512, 512), "white")
    for cell in rng.sample(range(9), count):
        x = 86 + 170 * (cell % 3) + rng.randint(-20, 20)
        y = 86 + 170 * (cell // 3) + rng.randint(-20, 20)
        ImageDraw.Draw(image).circle((x, y), rng.randint(40, 55), fill=rng.choice(_COLOURS))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


TASKS = {"addition": addition, "circles": circles}
