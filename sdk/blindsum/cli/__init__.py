"""The `blindsum` command: its arguments, and what it prints."""
