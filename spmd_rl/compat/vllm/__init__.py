"""What vLLM needs in order to live in the process of a trainer."""
