"""The maps that shrink updates and downloads, as both sides compute them. None needs torch."""
