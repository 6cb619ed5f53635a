"""Measures a run's time and memory, and shows its metrics: on the terminal, in TensorBoard and in W&B.
`html` makes the report, from the run's folder alone."""
