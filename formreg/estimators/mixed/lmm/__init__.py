"""The solver of linear mixed models, from per-group sufficient statistics."""
