"""Robust linear regression by M-estimation."""
