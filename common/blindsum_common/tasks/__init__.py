"""What a job's `[task]` table may say, for each kind of task that trains a model."""
