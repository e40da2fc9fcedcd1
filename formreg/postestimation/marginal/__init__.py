"""Reference grids, marginal means, their contrasts and slopes."""
