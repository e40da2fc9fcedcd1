"""Computations on a fitted result, written against the estimator protocols."""
