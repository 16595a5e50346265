"""Combining groups' totals so that a few bad sites cannot ruin the result."""
