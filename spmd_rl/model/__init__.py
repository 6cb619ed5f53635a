"""A model as its files describe it: its family, its shape, and its weights by name.
Nothing here builds a network, so all of it serves the checks before loading."""
