"""HTML for a notebook. Whatever a user or a member wrote stays plain text."""

import html
from collections.abc import Iterable, Sequence

from blindsum_common.text import printable

# These classes keep Jupyter from typesetting what lies between two dollar signs.
PLAIN_TEXT = "tex2jax_ignore mathjax_ignore"


def html_box(heading: str, *parts: str) -> str:
    """Put a heading, which is text, above some parts that are already HTML."""
    bold = f"<p><b>{_escaped(heading)}</b></p>" if heading else ""
    return f'<div class="{PLAIN_TEXT}">{bold}{"".join(parts)}</div>'


def html_lines(lines: Iterable[str]) -> str:
    """Format sentences, each on a line of its own."""
    text = "<br>".join(map(_escaped, lines))
    return f'<p style="white-space: pre-wrap">{text}</p>' if text else ""


def html_preformatted(lines: Iterable[str]) -> str:
    """Format lines whose columns are aligned with spaces."""
    text = "\n".join(map(_escaped, lines))
    return f'<pre style="white-space: pre-wrap">{text}</pre>'


def html_table(headings: Sequence[str], rows: Iterable[Sequence[str]], caption: str = "") -> str:
    """Format rows of text as a table."""
    head = "".join(f"<th>{_escaped(it)}</th>" for it in headings)
    cells = ("".join(f"<td>{_escaped(it)}</td>" for it in row) for row in rows)
    body = "".join(f"<tr>{row}</tr>" for row in cells)
    title = f"<caption>{_escaped(caption)}</caption>" if caption else ""
    return f"<table>{title}<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _escaped(text: str) -> str:
    return html.escape(printable(text))
