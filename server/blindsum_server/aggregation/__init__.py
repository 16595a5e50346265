"""Choosing sites, and running secure aggregation with them until a total is opened."""
