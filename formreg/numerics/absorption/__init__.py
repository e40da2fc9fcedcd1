"""Least squares on the indicator columns of factors with many levels, without forming them."""
