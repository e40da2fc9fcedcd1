"""Formula parsing, term algebra and term hierarchy. Independent of data."""
