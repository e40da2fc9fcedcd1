"""Optimisation and search: IRLS, the elastic net, best subsets and nearest neighbours."""
