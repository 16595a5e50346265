"""A whole job: reading its file, checking it, and finding its algorithm."""
