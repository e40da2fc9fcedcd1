"""The distribution of the largest of several t statistics, for simultaneous inference."""
