"""Conversion of text columns to numbers, dates and labels."""
