"""What each kind of release is, in the words of an approval request and of the audit log."""

_MEANINGS = {
    "size": "the site's size",
    "statistics": "column statistics",
    "histograms": "histograms of the columns",
    "distances": "distances from the overall histograms",
    "training": "a model update",
    "evaluation": "validation scores",
    "final evaluation": "final validation scores",
    "description": "counts and sums for a description",
    "survival counts": "counts of events and censored times",
    "regression moments": "counts and moments of the columns",
    "regression steps": "a regression's derivatives",
    "final regression steps": "a regression's final derivatives",
    "score histogram": "a histogram of a model's scores by outcome",
}


def release_text(kind: str) -> str:
    """Say what a query releases. One whose name says so already is given by its name."""
    return _MEANINGS.get(kind, kind)
