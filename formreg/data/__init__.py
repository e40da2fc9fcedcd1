"""Tables and files as chunks of typed columns. This package does not depend on formulas."""
