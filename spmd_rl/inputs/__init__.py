"""Everything that a run reads and checks before any model is loaded: the model's files, the layout, rows and rewards.
A dry run is this and no more."""
