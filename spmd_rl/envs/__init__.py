"""Environments, and the processes in which their episodes run.
Importing this is cheap, since those processes do."""

from spmd_rl.envs.environment import Environment
