"""Models with absorbed effects."""
