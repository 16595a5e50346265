"""Planning, submitting, following and fetching a job."""
