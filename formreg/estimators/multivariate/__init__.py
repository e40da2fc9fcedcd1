"""Least squares with several responses."""
