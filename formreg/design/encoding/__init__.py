"""Coding of factors and terms as design columns."""
