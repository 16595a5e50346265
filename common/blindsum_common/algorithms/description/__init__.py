"""The job `describe`: counts, means, quartiles, shares and missingness, overall and by group."""
