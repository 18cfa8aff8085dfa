"""Labelled frames for foreground segmentation, from the footage of a fixed camera."""
