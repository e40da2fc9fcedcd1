"""Model selection: add1 and drop1, stepwise and best-subsets search, and cross-validation."""
