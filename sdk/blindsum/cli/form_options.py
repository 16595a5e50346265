"""The options that describe a table's file format, for every command that reads a table."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from blindsum.cli.options import names

_OPTIONS: dict[str, tuple[Any, Any]] = {
    "columns": (
        str | None,
        Option(metavar="A,B,...", help="Name the columns of a table that has no header."),
    ),
    "header_line": (int | None, Option(metavar="N", help="The line that names the columns.")),
    "sheet": (str | None, Option(metavar="NAME", help="The workbook's sheet to read.")),
    "encoding": (str | None, Option(metavar="NAME", help="Such as utf-8, cp1252 or cp932.")),
    "separator": (str | None, Option(metavar="SIGN", help="comma, semicolon, tab, pipe or space.")),
    "decimal": (str | None, Option(metavar="MARK", help="point or comma: how to read 1.234.")),
    "dates": (
        str | None,
        Option(metavar="ORDER", help="day-first or month-first: how to read 01/02/2020."),
    ),
    "multiline": (
        bool | None,
        Option(
            "--multiline/--no-multiline",
            help="Whether a quoted cell can hold line breaks.",
            show_default=False,
        ),
    ),
    "skip_bad_rows": (
        bool | None,
        Option("--skip-bad-rows", help="Leave out rows with too many or too few cells."),
    ),
    "row_names": (
        bool | None,
        Option("--row-names", help="The header has no cell for the first column, as in R."),
    ),
}


def with_form_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options, in place of its parameter `form`, a FormOptions."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        from blindsum_common.tabular.reading.form import FormOptions

        form = {name: value for name in _OPTIONS if (value := given.pop(name)) is not None}
        form["columns"] = names(form.get("columns"))
        command(**given, form=FormOptions(**form))

    own = [it for it in inspect.signature(command).parameters.values() if it.name != "form"]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
        )
        for name, (kind, option) in _OPTIONS.items()
    ]
    vars(wrapper)["__signature__"] = inspect.Signature([*own, *added])
    wrapper.__annotations__ = {it.name: it.annotation for it in [*own, *added]}
    return wrapper
