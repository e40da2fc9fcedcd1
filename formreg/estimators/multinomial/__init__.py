"""Multinomial logistic regression: `multinom`."""
