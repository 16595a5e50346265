"""Reading a user's table as a job describes it.

Every cell is read as text and converted by the job's public description, never by what other
rows hold: under differential privacy one row must not cause an error or change another's value.
"""

from blindsum_client.tables.cells import spreadsheet_safe
from blindsum_client.tables.column import ColumnFit
from blindsum_client.tables.header import MissingColumnsError
from blindsum_client.tables.report import describe_fit
from blindsum_client.tables.rows import Rows, load_rows

__all__ = [
    "ColumnFit",
    "MissingColumnsError",
    "Rows",
    "describe_fit",
    "load_rows",
    "spreadsheet_safe",
]
