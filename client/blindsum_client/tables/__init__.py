"""Reading a user's table as a job describes it.

A table's form is settled first, from the whole file (`settling.py`). After that each cell is read
from its own text, the form and the job alone (`rows.py`). Under differential privacy one row must
not cause an error or change how another is read, so a job at a site takes only the second step.
"""

from blindsum_client.tables.cells import spreadsheet_safe
from blindsum_client.tables.column import ColumnFit
from blindsum_client.tables.form import FormOptions
from blindsum_client.tables.report import describe_fit
from blindsum_client.tables.rows import Rows
from blindsum_client.tables.settling import load_rows

__all__ = [
    "ColumnFit",
    "FormOptions",
    "Rows",
    "describe_fit",
    "load_rows",
    "spreadsheet_safe",
]
