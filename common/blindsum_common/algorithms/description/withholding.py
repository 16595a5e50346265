"""When a group has too few values for any figure."""

NO_VALUES = "there are no values"
TOO_NOISY = "there are too few values for this much privacy noise"

# How many standard deviations of its noise a denominator must be above zero.
_CLEAR = 5


def too_few(count: float, noise: float) -> str:
    """Say why nothing can be estimated from a count of values with this noise, or return ""."""
    if count >= max(_CLEAR * noise, 0.5):
        return ""
    return TOO_NOISY if noise else NO_VALUES
