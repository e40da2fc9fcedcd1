"""Folds and validation curves for estimators with a tuning parameter."""
