"""The formats of the files in which a job reports."""
