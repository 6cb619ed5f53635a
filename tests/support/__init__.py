"""What the tests share: tiny checkpoints, the Hugging Face oracle, and ranks to run on."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
