"""From prompts to scored groups of samples, which every rank then holds in full.
A sample is one completion, or an episode of several turns with an environment."""
