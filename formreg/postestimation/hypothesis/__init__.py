"""Wald tests, ANOVA tables and tests between nested models."""
