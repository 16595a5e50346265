"""Building a job's first model, and using a trained one."""
