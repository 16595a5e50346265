"""What the coordinator keeps: its database, its jobs' checkpoints, and backups of both."""
