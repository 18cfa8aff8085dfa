"""A generator's training step and losses."""
