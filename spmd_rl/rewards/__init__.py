"""Reward functions, and the worker processes that run them.
Importing this is cheap, since every worker does."""

from spmd_rl.rewards.standalone import math_reward
