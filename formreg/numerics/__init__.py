"""Numerical algorithms on plain arrays, independent of formulas and data frames."""
