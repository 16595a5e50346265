"""Writing a draft as commented TOML, in which users' text stays text."""

import json
import re
import textwrap
from collections.abc import Iterator

from blindsum.text import printable
from blindsum_cli.drafting.entries import Code, Described, Draft, LeftOut, tidy

_WIDTH = 100

_SITES = """\
# sites = ["bern", "lyon", "oslo"]   # wait for these; by default, all that offer the dataset
# seed = 0"""
_TRAINING = """\
# [training]
# rounds = 300
# validation = 0.2   # the share held back for evaluation; 0 turns that off"""
_BUDGET = """\
# epsilon = 3.0   # what this job takes from each site's budget; less is more private
# delta = 1e-5"""


def render(draft: Draft, dataset: str, person: str | None) -> str:
    name = f"{dataset}-{'-'.join(printable(draft.target.name).split())}"[:100]
    blocks = [
        ["\n#\n".join(map(_comment, draft.remarks))],
        [
            f"name = {_string(name)}",
            f"dataset = {_string(dataset)}   # the name that each site registered",
            _SITES,
        ],
        list(_task(draft.target)),
        list(_columns([entry for entry in draft.features if isinstance(entry, Described)])),
        list(_left_out([entry for entry in draft.features if isinstance(entry, LeftOut)])),
        [_TRAINING],
        [*_privacy(person), _BUDGET],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _task(target: Described) -> Iterator[str]:
    yield "[task]"
    yield 'kind = "table"'
    yield f"target = {_string(target.name)}"
    if target.note:
        yield _comment(target.note[0].upper() + target.note[1:])
    yield from _settings(target, "classes")
    if len(target.categories) > 2:
        yield "# Remove any class that means unknown: its rows are then not trained on."
        yield "# To merge classes, name the groups, as in classes = { no = [0], yes = [1, 2] }"
    yield '# model = "linear"   # or "mlp"'


def _columns(entries: list[Described]) -> Iterator[str]:
    yield _comment(
        "Numbers are clipped to min and max, and a narrower range needs less noise. A value that "
        "is not among the categories counts as missing, as do codes listed as missing = [...]. "
        "If numbers that were taken as codes are quantities, give min and max instead."
    )
    yield "# Remove any column that gives the outcome away, or is not known when you predict."
    yield "[task.columns]"
    for entry in entries:
        line = f"{_key(entry.name)} = {{ {', '.join(_settings(entry, 'categories'))} }}"
        yield f"{line}   # {printable(entry.note)}" if entry.note else line


def _left_out(entries: list[LeftOut]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for entry in entries:
        names.setdefault(entry.reason, []).append(_key(entry.name))
    for reason, group in names.items():
        yield _comment(f"Left out ({reason}): {', '.join(group)}")


def _privacy(person: str | None) -> list[str]:
    if person is not None:
        return ["[privacy]", 'unit = "person"', f"person = {_string(person)}"]
    return [
        "# [privacy]",
        '# unit = "record"   # if people have several rows: unit = "person" and person = "COLUMN"',
    ]


def _settings(entry: Described, categories: str) -> Iterator[str]:
    if entry.bounds is not None:
        yield f"min = {tidy(entry.bounds[0])!r}"
        yield f"max = {tidy(entry.bounds[1])!r}"
    elif isinstance(entry.categories, dict):
        groups = (f"{_key(label)} = {_list(codes)}" for label, codes in entry.categories.items())
        yield f"{categories} = {{ {', '.join(groups)} }}"
    else:
        yield f"{categories} = {_list(entry.categories)}"
    if entry.missing:
        yield f"missing = {_list(entry.missing)}"


def _list(codes: list[Code]) -> str:
    """An array, on several lines if it is long. TOML allows that even within braces."""
    items = [_string(code) if isinstance(code, str) else repr(code) for code in codes]
    if len(whole := f"[{', '.join(items)}]") <= _WIDTH:
        return whole
    lines = ["   "]
    for item in items:
        if len(lines[-1]) + len(item) + 2 > _WIDTH and lines[-1].strip():
            lines.append("   ")
        lines[-1] += f" {item},"
    return "\n".join(["[", *lines, "]"])


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _string(name)


def _string(text: str) -> str:
    # JSON's escapes are TOML's, but JSON leaves DEL and invisible characters as they are.
    literal = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in literal)


def _comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), _WIDTH - 2, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)
