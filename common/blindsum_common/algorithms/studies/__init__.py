"""The jobs of a study that train nothing, and what they have in common."""
