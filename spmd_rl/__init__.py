"""RL post-training with Megatron-Core and vLLM in one torchrun program, on one copy of the weights."""

__version__ = "0.1.0"
