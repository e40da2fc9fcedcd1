"""Summaries, comparison tables, reports and plots."""
