"""Carrying frames and public inputs between a site and the coordinator."""
