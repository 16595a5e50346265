"""Survival analysis: Kaplan-Meier curves, a log-rank test, hazard ratios and predicted risk."""
