"""Response distributions, link functions and likelihoods of generalised linear models."""
