"""Analysis of variance with several error strata, for balanced designs."""
