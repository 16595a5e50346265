"""Taking a database's URL wherever a command takes the path of a table."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from blindsum_common.errors import InputError


@contextlib.contextmanager
def query_files(arguments: Mapping[str, Any], tables: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield a command's arguments with a temporary query file in place of each URL.

    Those named in `tables` come as text, and leave as paths. Errors name the URL again.
    """
    from blindsum_common.tabular.reading.formats import reading
    from blindsum_common.tabular.reading.typed import queries

    given, query = dict(arguments), arguments["query"]
    if query is not None and query.lower().endswith(".sql") and "\n" not in query:
        with reading(Path(query)):
            given["query"] = query = queries.read_sql(Path(query))
    if query is not None and not query.strip():
        raise InputError("--query is empty. Give a SELECT, a .sql file or a table's name.")
    urls: dict[Path, str] = {}
    with contextlib.ExitStack() as stack:

        def file_for(text: str) -> Path:
            url = queries.checked_url(text, Path.cwd())
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "query.sql")
            path.write_text(queries.QueryFile(url, query or "").text, encoding="utf-8")
            urls[path], given["query"] = url, None
            return path

        for name in tables:
            if (text := arguments[name]) is not None:
                given[name] = file_for(text) if queries.is_url(text) else Path(text)
        if entries := arguments.get("site"):
            given["site"] = []
            for entry in entries:
                name, _, place = entry.partition("=")
                if queries.is_url(entry):
                    raise InputError("--site has a URL and no name. Write NAME=URL.")
                given["site"].append(
                    f"{name}={file_for(place)}" if queries.is_url(place) else entry
                )
        try:
            yield given
        except InputError as error:
            for path, url in urls.items():
                error.args = (str(error).replace(str(path), url),)
            raise
