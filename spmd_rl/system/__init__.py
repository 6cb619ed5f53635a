"""Processes and the operating system: the ranks, signals, child processes, users' code and the terminal.
Nothing here knows of models."""
