"""Everything that a run reads and checks before any model is loaded."""
