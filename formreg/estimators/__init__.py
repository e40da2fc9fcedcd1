"""The estimator protocols, and one subpackage for each estimator."""
