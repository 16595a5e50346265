"""Running one job from its last checkpoint to its end, and exporting its results."""
