"""Tables and documents, their number formatting, and their renderers."""
