"""The options that describe a table's file format, for every command that reads a table."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option

from blindsum.cli.database_urls import query_files
from blindsum.cli.options import names

# The parameters that hold the path of a table, and so can hold a database's URL.
_TABLES = {"path", "table", "sample", "data"}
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
    "query": (
        str | None,
        Option(metavar="SQL", help="For a database: a SELECT, a .sql file or a table's name."),
    ),
}


def with_form_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command these options, in place of its parameter `form`, a FormOptions."""

    @functools.wraps(command)
    def wrapper(**typed: Any) -> None:
        from blindsum_common.tabular.reading.form import FormOptions

        with query_files(typed, tables) as given:
            form = {name: value for name in _OPTIONS if (value := given.pop(name)) is not None}
            form["columns"] = names(form.get("columns"))
            command(**given, form=FormOptions(**form))

    own = [it for it in inspect.signature(command).parameters.values() if it.name != "form"]
    tables = [it.name for it in own if it.name in _TABLES]
    own = [_as_text(it) if it.name in tables else it for it in own]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
        )
        for name, (kind, option) in _OPTIONS.items()
    ]
    vars(wrapper)["__signature__"] = inspect.Signature([*own, *added])
    wrapper.__annotations__ = {it.name: it.annotation for it in [*own, *added]}
    return wrapper


def _as_text(parameter: inspect.Parameter) -> inspect.Parameter:
    """Have a path passed as it was typed, since a Path would drop one of a URL's slashes."""
    kind, information = get_args(parameter.annotation)
    text: Any = str if kind is Path else str | None
    return parameter.replace(annotation=Annotated[text, information])
