"""Validating a finished table model: the job of kind `evaluate`, and its figures."""
