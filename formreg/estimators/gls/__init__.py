"""Generalised least squares, for errors that are correlated or have unequal variances."""
