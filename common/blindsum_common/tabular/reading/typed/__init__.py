"""Tables whose columns have names and types of their own: Parquet, statistics files and queries.

Each stored value becomes the text that a CSV export would have, and is then read like any cell.
"""
