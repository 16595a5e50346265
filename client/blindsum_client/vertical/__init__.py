"""A site as a party to a vertical job. `course.py` has all that leaves it."""
