"""What the tests share: tiny checkpoints, the Hugging Face oracle, and ranks to run on."""
