"""Conversion between the parts that all models share and their `serialization.schema` records."""
