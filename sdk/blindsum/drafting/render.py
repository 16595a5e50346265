"""Lays out a draft as a job file, with comments that guide whoever edits it.

Users' text, such as column names and categories, enters the file in two ways only. In settings,
tomlkit quotes it. In comments, `printable` keeps it from starting a new line.
"""

import textwrap
from collections.abc import Iterator, Mapping

import tomlkit
from tomlkit.items import Array, InlineTable

from blindsum.drafting.entries import (
    Code,
    ColumnDescription,
    Draft,
    ExcludedColumn,
    ModelChoice,
    Setting,
    StudyDraft,
    tidy,
)
from blindsum_common.settings.toml_writing import to_toml
from blindsum_common.text import printable

_WIDTH = 100
_INDENT = "    "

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
_COHORT = """\
# [data]
# where = "age >= 65"   # to use only some rows: a condition in SQL"""
_REFERENCE = "[task.reference]   # the category against which each column's others are compared"
_BUDGET = """\
# epsilon = 3.0   # what this job takes from each site's budget; less is more private
# delta = 1e-5"""


def render(draft: Draft, dataset: str, person: str | None) -> str:
    """Return the job file of a table job."""
    return _joined(
        *_head(draft.remarks, draft.target.name, dataset, [_SITES]),
        [*_task("table", draft.target), *_shares(draft.target), *_model(draft.model)],
        _advice(),
        *_columns(["task"], draft.features),
        [_TRAINING],
        [*_privacy(person), _BUDGET],
    )


def render_vertical(
    target: ColumnDescription,
    parties: Mapping[str, list[ColumnDescription | ExcludedColumn]],
    remarks: list[str],
    dataset: str,
    id: str,
    holder: str,
) -> str:
    """Return the job file of a vertical job, in which `holder` is the party with the labels."""
    task = [_setting("id", id), _setting("label_holder", holder)]
    return _joined(
        *_head(remarks, target.name, dataset, []),
        [*_task("vertical", target), *task, '# model = "mlp"   # or "linear"'],
        _advice(),
        *(it for name in parties for it in _columns(["task", "parties", name], parties[name])),
        [_VERTICAL],
        [_LABEL_PRIVACY if target.categories else _EXACT_LABELS],
    )


def render_study(draft: StudyDraft, dataset: str, person: str | None) -> str:
    """Return the job file of a description, a regression, a survival analysis or an evaluation."""
    derived = [_setting(name, text) for name, text in draft.derived.items()]
    references = [_setting(name, label) for name, label in draft.references.items()]
    return _joined(
        *_head(draft.remarks, draft.subject, dataset, [_SITES]),
        [_COHORT],
        ["[data.derive]", *derived] if derived else [],
        ["[task]", _setting("kind", draft.kind), *map(_commented, draft.settings)],
        [_REFERENCE, *references] if references else [],
        [_comment(draft.advice)] if draft.advice else [],
        *(_columns(["task"], draft.columns) if draft.columns else []),
        [*_privacy(person), _BUDGET],
    )


def _commented(setting: Setting) -> str:
    lines = [_comment(setting.comment)] if setting.comment else []
    if setting.key:
        lines.append(_setting(setting.key, _laid_out(setting.value)))
    return "\n".join(lines)


def _laid_out(value: object) -> object:
    if isinstance(value, dict):
        return _inline_table({key: _laid_out(it) for key, it in value.items()})
    return _array(value) if isinstance(value, list) else value


def _joined(*blocks: list[str]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def _head(remarks: list[str], subject: str, dataset: str, more: list[str]) -> list[list[str]]:
    name = f"{dataset}-{'-'.join(printable(subject).split())}"[:100]
    registered = _setting("dataset", dataset, "the name that each site registered")
    return [["\n#\n".join(map(_comment, remarks))], [_setting("name", name), registered, *more]]


def _task(kind: str, target: ColumnDescription) -> Iterator[str]:
    yield "[task]"
    yield _setting("kind", kind)
    yield _setting("target", target.name)
    if target.note:
        yield _comment(target.note[0].upper() + target.note[1:])
    for key, value in _description(target, "classes").items():
        yield _setting(key, value)
    if len(target.categories) > 2:
        yield "# Remove any class that means unknown: its rows are then not trained on."
        yield "# To merge classes, name the groups, as in classes = { no = [0], yes = [1, 2] }"


def _shares(target: ColumnDescription) -> Iterator[str]:
    if target.rarest_share is not None:
        yield _setting("rarest_share", target.rarest_share, "in the sample; `job plan` uses it")
    if target.max_unknown is not None:
        yield "# A job stops if a larger share of targets is none of its values. This is twice the"
        yield "# share of the sample's rows whose rare values were left out."
        yield _setting("max_unknown", target.max_unknown)


def _model(choice: ModelChoice) -> Iterator[str]:
    if choice.model == "mlp":
        yield _comment(f"{choice.scores} With few rows at the sites, noise can undo that lead.")
        yield 'model = "mlp"   # or "linear"'
        return
    why = "Nothing here tells which model is better."
    if choice.scores:
        why = f"{choice.scores} That is no clear lead for mlp, which can still win with more rows."
    yield _comment(why)
    yield "# To find out, run both and use `blindsum job compare`."
    yield '# model = "linear"   # or "mlp"'


def _advice() -> list[str]:
    return [
        _comment(
            "Numbers are clipped to min and max, and a narrower range needs less noise. A value "
            "that is not among the categories counts as missing, as do codes listed as missing = "
            "[...]. If numbers that were taken as codes are quantities, give min and max instead."
        ),
        "# Remove any column that gives the outcome away, or is not known when you predict.",
    ]


def _columns(
    table: list[str], entries: list[ColumnDescription | ExcludedColumn]
) -> list[list[str]]:
    lines = [f"[{tomlkit.key([*table, 'columns']).as_string()}]"]
    for entry in entries:
        if isinstance(entry, ColumnDescription):
            description = _inline_table(_description(entry, "categories"))
            lines.append(_setting(entry.name, description, entry.note))
    return [lines, [*_left_out([entry for entry in entries if isinstance(entry, ExcludedColumn)])]]


def _left_out(entries: list[ExcludedColumn]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for entry in entries:
        names.setdefault(entry.reason, []).append(tomlkit.key(entry.name).as_string())
    for reason, group in names.items():
        yield _comment(f"Left out ({reason}): {', '.join(group)}")


def _privacy(person: str | None) -> list[str]:
    if person is not None:
        return ["[privacy]", 'unit = "person"', _setting("person", person)]
    return [
        "# [privacy]",
        '# unit = "record"   # if people have several rows: unit = "person" and person = "COLUMN"',
    ]


def _description(entry: ColumnDescription, categories_key: str) -> dict[str, object]:
    """Return a column's settings. A target has "classes" where a feature has "categories"."""
    settings: dict[str, object] = {}
    if entry.bounds is not None:
        settings["min"], settings["max"] = map(tidy, entry.bounds)
    else:
        settings[categories_key] = _laid_out(entry.categories)
    if entry.scale:
        settings["scale"] = entry.scale
    if entry.wildcards:
        settings["wildcards"] = True
    if entry.missing:
        settings["missing"] = _array(entry.missing)
    return settings


def _setting(key: str, value: object, note: str = "") -> str:
    line = to_toml({key: value}).removesuffix("\n")
    return f"{line}   # {printable(note)}" if note else line


def _inline_table(settings: Mapping[str, object]) -> InlineTable:
    """Return an inline table with a space inside each brace, as the documentation writes them."""
    table = tomlkit.inline_table()
    table.append(None, tomlkit.ws(" "))
    table.update(settings)
    table.append(None, tomlkit.ws(" "))
    return table


def _array(codes: list[Code]) -> Array:
    """Return an array, on several lines if it is long. TOML allows that even within braces."""
    array = tomlkit.item(codes)
    if len(array.as_string()) <= _WIDTH:
        return array
    lines = [_INDENT]
    for item in array:
        text = f"{item.as_string()},"
        if len(lines[-1]) + len(text) > _WIDTH and lines[-1].strip():
            lines.append(_INDENT)
        lines[-1] += f"{text} "
    return tomlkit.array("\n".join(["[", *map(str.rstrip, lines), "]"]))


def _comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), _WIDTH - 2, break_on_hyphens=False)
    return "\n".join(f"# {line}" for line in lines)
