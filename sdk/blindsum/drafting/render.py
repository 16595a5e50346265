"""Writing a draft as commented TOML, in which users' text stays text."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping

from blindsum.drafting.entries import Code, Described, Draft, LeftOut, tidy
from blindsum_common.text import printable

_WIDTH = 100

_SITES = """\
# sites = ["bern", "lyon", "oslo"]   # wait for these; by default, all that offer the dataset
# seed = 0"""
_TRAINING = """\
# [training]
# rounds = 300
# validation = 0.2   # the share held back for evaluation; 0 turns that off"""
_VERTICAL = """\
# [training]
# rounds = 10   # passes over the shared rows
# validation = 0.2"""
_LABEL_PRIVACY = """\
[privacy]
label_epsilon = 3.0   # without it, gradients give the labels away to the other parties"""
_EXACT_LABELS = """\
# Gradients give a numeric target away to the other parties, so the label holder must consent to
# that in its policy. To protect it, cut it into classes and set privacy.label_epsilon."""
_BUDGET = """\
# epsilon = 3.0   # what this job takes from each site's budget; less is more private
# delta = 1e-5"""


def render(draft: Draft, dataset: str, person: str | None) -> str:
    return _joined(
        *_head(draft.remarks, draft.target, dataset, [_SITES]),
        [*_task("table", draft.target), *_shares(draft.target), '# model = "linear"   # or "mlp"'],
        _advice(),
        *_columns("task", draft.features),
        [_TRAINING],
        [*_privacy(person), _BUDGET],
    )


def render_vertical(
    target: Described,
    parties: Mapping[str, list[Described | LeftOut]],
    remarks: list[str],
    dataset: str,
    id: str,
    holder: str,
) -> str:
    task = [f"id = {_string(id)}", f"label_holder = {_string(holder)}"]
    return _joined(
        *_head(remarks, target, dataset, []),
        [*_task("vertical", target), *task, '# model = "mlp"   # or "linear"'],
        _advice(),
        *(it for name in parties for it in _columns(f"task.parties.{_key(name)}", parties[name])),
        [_VERTICAL],
        [_LABEL_PRIVACY if target.categories else _EXACT_LABELS],
    )


def _joined(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _head(remarks: list[str], target: Described, dataset: str, more: list[str]) -> list[list[str]]:
    name = f"{dataset}-{'-'.join(printable(target.name).split())}"[:100]
    registered = f"dataset = {_string(dataset)}   # the name that each site registered"
    return [["\n#\n".join(map(_comment, remarks))], [f"name = {_string(name)}", registered, *more]]


def _task(kind: str, target: Described) -> Iterator[str]:
    yield "[task]"
    yield f'kind = "{kind}"'
    yield f"target = {_string(target.name)}"
    if target.note:
        yield _comment(target.note[0].upper() + target.note[1:])
    yield from _settings(target, "classes")
    if len(target.categories) > 2:
        yield "# Remove any class that means unknown: its rows are then not trained on."
        yield "# To merge classes, name the groups, as in classes = { no = [0], yes = [1, 2] }"


def _shares(target: Described) -> Iterator[str]:
    if target.rarest_share is not None:
        yield f"rarest_share = {target.rarest_share!r}   # in the sample; `job plan` uses it"
    if target.max_unknown is not None:
        yield "# A job stops if a larger share of targets is none of its values. This is twice the"
        yield "# share of the sample's rows whose rare values were left out."
        yield f"max_unknown = {target.max_unknown!r}"


def _advice() -> list[str]:
    return [
        _comment(
            "Numbers are clipped to min and max, and a narrower range needs less noise. A value "
            "that is not among the categories counts as missing, as do codes listed as missing = "
            "[...]. If numbers that were taken as codes are quantities, give min and max instead."
        ),
        "# Remove any column that gives the outcome away, or is not known when you predict.",
    ]


def _columns(table: str, entries: list[Described | LeftOut]) -> list[list[str]]:
    lines = [f"[{table}.columns]"]
    for entry in entries:
        if isinstance(entry, Described):
            line = f"{_key(entry.name)} = {{ {', '.join(_settings(entry, 'categories'))} }}"
            lines.append(f"{line}   # {printable(entry.note)}" if entry.note else line)
    return [lines, [*_left_out([entry for entry in entries if isinstance(entry, LeftOut)])]]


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
