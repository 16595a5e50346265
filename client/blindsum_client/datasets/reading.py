"""Reading a registered table for a job, by the form that was settled for it."""

from pathlib import Path

from blindsum_client.datasets.registration import Registration
from blindsum_common.errors import InputError
from blindsum_common.settings.columns import Schema
from blindsum_common.tabular.reading.formats import open_table, reading
from blindsum_common.tabular.reading.header import locate
from blindsum_common.tabular.reading.rows import Rows, read_rows


def read_registered(
    path: Path,
    registration: Registration | None,
    schema: Schema,
    *,
    person: str | None,
    need_target: bool = True,
    keep_ids: bool = False,
    content_key: bytes | None = None,
) -> Rows:
    """Read a registered table. If its file has changed, that fails alike for all jobs."""
    if registration is None or registration.form is None:
        raise InputError(f"{path} is not registered as a table. Run `blindsum client update`.")
    if registration.is_query:  # It is only a name for messages.
        path = Path("The query's result")
    with reading(path):
        table = open_table(path, registration.form)
        try:
            locate(path, table, registration.offered)
        except InputError as error:
            raise InputError(
                f"The file's form has changed since it was registered. {error} Then run "
                "`blindsum client update`."
            ) from None
        table.check_size(path, 1)  # It may have grown since it was registered.
        return read_rows(
            path,
            table,
            schema,
            person=person,
            loose_ids=registration.loose_ids,
            need_target=need_target,
            keep_ids=keep_ids,
            content_key=content_key,
        )
