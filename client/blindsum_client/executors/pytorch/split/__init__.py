"""One party's computation in split learning, for vertical jobs."""
