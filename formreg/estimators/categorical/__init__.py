"""What `polr` and `multinom` share: the response coding, the passes over rows, and the fit."""
