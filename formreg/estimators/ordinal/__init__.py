"""Cumulative link models for an ordered response: `polr`."""
