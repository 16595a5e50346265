"""The public side of the table task: what follows from the job file and opened totals."""
