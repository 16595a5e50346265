"""Registering a dataset: its form, the columns that it offers, and a fingerprint of its rows."""
