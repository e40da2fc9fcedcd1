"""Classical and sandwich covariances of the coefficients."""
