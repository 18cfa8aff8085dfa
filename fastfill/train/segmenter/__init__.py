"""A segmenter's training step and losses."""
