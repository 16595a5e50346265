"""What a job computes: the queries that it asks, and what it makes of their totals."""
