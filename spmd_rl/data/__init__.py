"""From the user's rows to tokenized prompts, in an order that depends on the seed alone."""
