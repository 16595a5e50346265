"""The daemon: a site's conversation with the coordinator, and its part in each job."""
