"""The group lasso, which selects whole terms under the hierarchical principle."""
