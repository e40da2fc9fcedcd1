"""The bootstrap: sampling schemes, the repeated fit, and intervals."""
