"""Input size limits, checked before time or memory is spent on the input."""

# In characters.
MAX_FORMULA_LENGTH = 200_000
MAX_FORMULA_TOKENS = 40_000
MAX_NESTING_DEPTH = 100
MAX_TERMS = 50_000
# Pairs of terms that `*`, `:` and `^` may combine in one formula, duplicates included.
MAX_TERM_PRODUCTS = 3_000_000
# Columns of the design matrix.
MAX_COLUMNS = 50_000
# The R factor has min(row_count, column_count) * column_count cells.
MAX_R_FACTOR_CELLS = 20_000**2
# Degree of a polynomial or spline.
MAX_DEGREE = 100
MAX_BASIS_COLUMNS = 1000
# Bound on the response's Euclidean norm and on its reciprocal, so that sums of squares neither
# overflow nor underflow.
MAX_RESPONSE_NORM = 1e140
# Random effects of a mixed model outside its largest grouping and those that it is nested in. They
# form a dense Schur complement, whose time is cubic and whose memory is quadratic in this number.
MAX_CROSSED_EFFECTS = 6000
