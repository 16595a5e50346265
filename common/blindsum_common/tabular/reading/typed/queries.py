"""A database's URL and a query, as a table's owner gives them.

Every command reads a table from a path, so a query is named by a query file: a .sql file whose
first line is `-- database: URL`. No URL here has a password, so any can be stored and shown.
"""

import re
from pathlib import Path
from typing import NamedTuple

from blindsum_common.errors import InputError

SQLITE = "sqlite:///"
_FIRST_LINE = re.compile(r"\s*--\s*database:[ \t]*(.*)", re.IGNORECASE)
_URL = re.compile(r"(?:jdbc:)?[A-Za-z][\w+]+://")
_SECRET = re.compile(r"password|pwd|secret|scram_", re.IGNORECASE)
_NAME = r'(?:[^\W\d][\w$]*|"[^"]+")'
_TABLE = re.compile(rf"{_NAME}(?:\.{_NAME})?")
_MAX_BYTES = 1 << 20
_FORMS = "Give a URL such as postgresql://user@host/name or sqlite:///path/to/file.db."


class QueryFile(NamedTuple):
    """What a query file holds. The query may be empty, and given by --query."""

    url: str
    query: str

    @property
    def text(self) -> str:
        return f"-- database: {self.url}\n{self.query}"


def is_url(text: str) -> bool:
    return _URL.match(text) is not None


def read_sql(path: Path) -> str:
    """Return the text of a .sql file. Raises InputError if it is too long or is not UTF-8."""
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    try:
        if len(data) <= _MAX_BYTES:
            return data.decode("utf-8-sig")
    except UnicodeError:
        pass
    raise InputError(f"{path} is not a query. Save one as UTF-8, in at most 1 MiB.")


def is_query_file(path: Path) -> bool:
    if path.suffix.lower() != ".sql" or not path.is_file():
        return False
    with path.open("rb") as file:
        return _FIRST_LINE.match(file.read(200).decode("utf-8-sig", errors="replace")) is not None


def query_at(path: Path) -> QueryFile:
    """Return what a query file holds, or for an SQLite file its own URL with no query."""
    text = read_sql(path) if is_query_file(path) else ""
    if first := _FIRST_LINE.match(text):
        return QueryFile(checked_url(first[1].strip(), path.parent), text[first.end() :].strip())
    return QueryFile(f"{SQLITE}{path.absolute()}", "")


def checked_url(text: str, folder: Path) -> str:
    """Return a URL in one spelling, with an SQLite file's path taken from `folder`.

    Raises InputError if it is unusable or has a password. No message repeats it.
    """
    import sqlalchemy as sa  # Only a database needs it.

    try:
        url = sa.make_url(text)
    except (ValueError, sa.exc.ArgumentError):
        raise InputError(f"The database's URL cannot be read. {_FORMS}") from None
    # After an @ in a password, the rest of it is taken for the host or the database.
    stray = "@" in f"{url.host}{url.database}" and url.get_backend_name() != "sqlite"
    if url.password is not None or stray or any(map(_SECRET.search, url.query)):
        raise InputError(
            "The database's URL has a password, which would be stored and shown. Leave it out, "
            "and put it in the file ~/.pgpass or the variable PGPASSWORD of the account that runs "
            "Blindsum."
        )
    if url.get_backend_name() == "sqlite" and url.database:
        return f"{SQLITE}{(folder / url.database).absolute()}"
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql").render_as_string()
    raise InputError(f"Only PostgreSQL and SQLite can be queried. {_FORMS}")


def identity_of(url: str) -> str:
    """Return a text that is equal for checked URLs of one database, whatever role or options."""
    import sqlalchemy as sa

    if url.startswith(SQLITE):
        return f"{SQLITE}{Path(url.removeprefix(SQLITE)).resolve()}"
    parsed = sa.make_url(url)
    given = parsed.translate_connect_args(username="user", database="dbname")
    given |= {key: ",".join(values) for key, values in parsed.normalized_query.items()}
    host = given.get("host") or given.get("hostaddr") or given.get("service") or ""
    is_local = host.startswith("/") or host.lower() in ("localhost", "127.0.0.1", "::1")
    name = given.get("dbname") or given.get("user", "")
    return f"postgresql://{'' if is_local else host.lower()}:{given.get('port', 5432)}/{name}"


def statement_of(query: str) -> str:
    """Return the query, or for a table's name the query for all of that table."""
    query = query.strip()
    return f"SELECT * FROM {query}" if _TABLE.fullmatch(query) else query
