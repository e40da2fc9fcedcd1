"""The public functions and model classes, the pipeline and the estimator registry."""
