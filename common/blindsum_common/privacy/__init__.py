"""Differential privacy: accounting, calibration and secret randomness."""
