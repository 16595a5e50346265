"""Regression by Newton's method on private sums of bounded scores.

Clipping a row's gradient would bias the coefficients, since how much is clipped depends on the
outcome. Here each row gets a weight from its covariates alone, small enough that its score is
bounded whatever its outcome. The weighted score still has a mean of zero at the true coefficients
(Avella-Medina, Bradshaw and Loh 2023). Covariates are whitened first, so that few rows need a
weight below 1, and the noise is as large in every direction as the information.
"""
