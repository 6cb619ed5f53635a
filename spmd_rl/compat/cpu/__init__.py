"""What Megatron and vLLM need in order to run on a host with no GPU."""
