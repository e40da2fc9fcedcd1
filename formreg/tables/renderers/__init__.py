"""One renderer for each output format. Each converts a sequence of document blocks."""
