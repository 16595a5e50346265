"""Files, databases, audit logs and backups that survive a crash."""
