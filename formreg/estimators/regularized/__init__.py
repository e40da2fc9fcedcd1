"""Ridge, lasso, elastic-net and principal-components regression."""
