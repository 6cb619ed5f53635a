"""What a run leaves on the disk: its folder and its checkpoints.
Each format has a version, and nothing has its name until it is whole."""
