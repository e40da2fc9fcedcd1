"""Evaluation of a formula's expressions on the columns of a chunk."""
