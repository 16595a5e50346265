"""Settling a table's form (encoding, separator, header, decimal mark) from the whole file.

This runs on the file's own machine when it is registered, and never for a job.
"""
