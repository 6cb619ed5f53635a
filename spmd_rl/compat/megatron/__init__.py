"""What Megatron and Bridge need in order to run without Transformer Engine and Apex."""
