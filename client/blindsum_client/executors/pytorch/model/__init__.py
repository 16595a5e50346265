"""Loading a task's code, and handling its model, batches and random generators."""
