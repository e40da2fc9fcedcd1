"""Nearest-neighbours regression."""
