"""Value labels, by which a job can name a cell of a SAS, Stata or SPSS file as well as by its code.

Which of the two a job means follows from the job and the form alone, and never from a row.
"""

from collections.abc import Collection, Iterator, Mapping

from blindsum_common.tabular.reading.cells import cell_key, shorten
from blindsum_common.tabular.reading.form import Form
from blindsum_common.tabular.reading.numerals import read_number


def spellings(labels: Mapping[str, str], named: Collection[str]) -> dict[str, list[str]]:
    """Return the texts that each labelled cell may stand for, in the order in which to try them.

    `named` are the job's values for the column. One text can be a code and another code's label, as
    where 1 is labelled "0" and 2 is labelled "1". It is then what more of the job's values are.
    """
    wanted = {*map(_key, named)}
    codes, words = {*map(_key, labels)}, {*map(_key, labels.values())}
    if len(wanted & words) > len(wanted & codes):
        return {it: [label] if _key(it) in words else [label, it] for it, label in labels.items()}
    return {it: [it] if _key(label) in codes else [it, label] for it, label in labels.items()}


def label_notes(form: Form) -> Iterator[str]:
    """Yield a warning for each column that has other numbers as the labels of its codes."""
    for name, labels in form.labels.items():
        for code, label in labels.items():
            number, stored = read_number(label), read_number(code)
            if number and stored and not number.censored and number.value != stored.value:
                yield (
                    f"In {name!r}, the code {code} has the label {shorten(label)!r}. As a number "
                    "and in [data], it is the code. If the labels are the amounts, store those."
                )
                break


def _key(text: str) -> str:
    key = cell_key(text)
    return {"true": "1", "false": "0"}.get(key, key)
