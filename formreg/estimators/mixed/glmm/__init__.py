"""Generalised linear mixed models, by the Laplace approximation or adaptive quadrature."""
