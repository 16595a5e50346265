"""Turning a caller's arguments into the values that the command's options give."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from blindsum_common.errors import InputError
from blindsum_common.tabular.reading.form import FormOptions


def texts(values: Iterable[object] | None) -> list[str] | None:
    """Return each value as text. A single value stands for a list of one."""
    if values is None:
        return None
    is_single = isinstance(values, str) or not isinstance(values, Iterable)
    return [str(values)] if is_single else [*map(str, values)]


def form_options(form: Mapping[str, Any] | None) -> FormOptions:
    """Return what a caller says of a file's form, as in `{"decimal": "comma"}`."""
    known = [field.name for field in dataclasses.fields(FormOptions)]
    if unknown := [key for key in form or {} if key not in known]:
        raise InputError(f"A form has no key {unknown[0]!r}. Use any of: {', '.join(known)}.")
    return FormOptions(**(form or {}))
