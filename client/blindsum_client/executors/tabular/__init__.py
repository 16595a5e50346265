"""The executor for jobs on tables. It computes in NumPy, and never imports torch."""
