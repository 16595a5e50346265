"""What all of a report's figures share: their style, their labels, and their form in the page."""

import base64
import contextlib
import io
import textwrap
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from blindsum_common.text import printable

INK, GREY, FAINT = "#1c2530", "#56626f", "#c4ccd4"
# Okabe and Ito's colours, which readers with a colour vision deficiency can tell apart.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"
FONT_POINTS = 9
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "font.size": FONT_POINTS,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Draw with the report's style, in which a dollar sign is text, whatever the user's own."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        # Text stays text in the SVG file, so the browser finds a font for any script.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def data_url(figure: Figure) -> str:
    """The figure as an SVG file in a data URL."""
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"


def wrapped(text: str, width: int, most_lines: int = 3) -> str:
    """A name as a few lines, each no wider than so many usual letters.

    A longer name loses its middle, since names that are alike tend to differ at either end.
    """
    text = printable(text)
    width = min(width, int(width * len(text) / max(letters_wide(text), 1))) or 1
    lines = textwrap.wrap(text, width)
    if len(lines) > most_lines:
        lines[most_lines - 1 :] = ["\N{HORIZONTAL ELLIPSIS}" + text[1 - width :]]
    return "\n".join(lines)


def letters_wide(text: str) -> float:
    """About how many lower-case letters the longest line is as wide as."""

    def width(letter: str) -> float:
        if unicodedata.east_asian_width(letter) in ("W", "F") or letter in "MWmw@%":
            return 1.7
        return 1.2 if letter.isupper() else 1.0

    return max(sum(map(width, line)) for line in text.split("\n"))


def add_legend(axes: Axes, lines: Sequence[Artist], names: Sequence[str], **options: Any) -> None:
    """Name the lines. Some versions of matplotlib drop a label that starts with an underscore."""
    legend = axes.legend(lines, ["line"] * len(lines), frameon=False, **options)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
