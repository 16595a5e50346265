"""Reaching the coordinator, and enrolling with it."""
