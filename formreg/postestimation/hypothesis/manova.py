"""Multivariate tests of terms and of nested models, from the eigenvalues of E⁻¹H.

H and E are the cross-products of the hypothesis and of the residuals. Only their factors are
formed. The F approximations are those of R's `summary.manova`.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from formreg.errors import OptionError, check_choice
from formreg.estimators.base import get_capability, require_capability
from formreg.estimators.protocols import SupportsResponses, SupportsWald
from formreg.estimators.submodels import ColumnBasisFinder
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.distributions import compute_f_p_value

type MultivariateTest = Literal["pillai", "wilks", "hotelling", "roy"]

_TITLE_BY_TEST = {
    "pillai": "Pillai",
    "wilks": "Wilks",
    "hotelling": "Hotelling-Lawley",
    "roy": "Roy",
}
_COLUMN_NAMES = ("value", "statistic", "num_df", "den_df", "p_value")


def resolve_test(result: SupportsWald, test: str | None) -> str | None:
    """Return the multivariate test for `result`, by default Pillai's, or None if it has none."""
    if test is not None:
        if not get_capability(result, SupportsResponses) and test not in _TITLE_BY_TEST:
            # As for any other R keyword without an equivalent, such as test="Chisq".
            raise TypeError(
                f"anova() got test={test!r}, which has no equivalent for one response: the test is "
                "chosen from the model's family and covariance."
            )
        remedy = "It is for several responses, as in lm('cbind(y1, y2) ~ x')."
        require_capability(result, SupportsResponses, f"anova(test={test!r})", remedy)
        check_choice("test", test, _TITLE_BY_TEST)
        if result.uses_wald_tests:
            raise OptionError(
                f"test={test!r} assumes one residual covariance for all rows, but the model has "
                "robust standard errors. Omit test for Wald tests, or omit vcov= and cluster=."
            )
        return test
    has_responses = get_capability(result, SupportsResponses) is not None
    return "pillai" if has_responses and not result.uses_wald_tests else None


def get_test_titles(test: str) -> dict[str, str | None]:
    """Return the printed titles of the columns of `test`."""
    return {
        "value": _TITLE_BY_TEST[test],
        "statistic": "Approx. F",
        "num_df": "Num. Df",
        "den_df": "Den. Df",
        "p_value": "Pr(>F)",
    }


def list_test_notes(test: str) -> list[str]:
    """Return the caveat on Roy's test, if that is `test`."""
    note = "Where Df > 1, the F for Roy's root is an upper bound, so the p-value is a lower bound."
    return [note] if test == "roy" else []


def _complete_test(value: float, ratio: float, num_df: float, den_df: float) -> list[float]:
    """Return a row of `_COLUMN_NAMES`, whose F statistic is `ratio` * `den_df` / `num_df`."""
    statistic = ratio * den_df / num_df if den_df > 0 else np.nan
    return [value, statistic, num_df, den_df, float(compute_f_p_value(statistic, num_df, den_df))]


def _run_wilks_test(log_ratio: float, df: float, width: int, df_resid: float) -> list[float]:
    """Return Rao's F test of Wilks' lambda, which is exp(-`log_ratio`), for `width` responses."""
    num_df, denominator = width * df, width**2 + df**2 - 5
    root = np.sqrt((num_df**2 - 4) / denominator) if denominator > 0 else 1.0
    den_df = (df_resid - (width - df + 1) / 2) * root - (num_df - 2) / 2
    return _complete_test(np.exp(-log_ratio), np.expm1(log_ratio / root), num_df, den_df)


def _run_test(test: str, effects: Array, residual_factor: Array, df_resid: int) -> list[float]:
    """Return a row of `_COLUMN_NAMES` for H = `effects`' `effects`, of shape (df, responses)."""
    df, width = effects.shape
    if not df:
        return [np.nan] * len(_COLUMN_NAMES)
    roots = np.square(np.linalg.svdvals(solve_upper(residual_factor, effects.T, transposed=True)))
    root_count, larger_count = min(df, width), max(df, width)
    if test == "wilks":
        return _run_wilks_test(float(np.log1p(roots).sum()), df, width, df_resid)
    if test == "roy":
        return _complete_test(roots[0], roots[0], larger_count, df_resid - larger_count + df)
    if test == "hotelling":
        den_df = root_count * (df_resid - width - 1) + 2
        return _complete_test(roots.sum(), roots.sum() / root_count, df * width, den_df)
    trace, complement = (roots / (1 + roots)).sum(), (1 / (1 + roots)).sum()
    den_df = root_count * (df_resid - width + root_count)
    return _complete_test(trace, trace / complement, df * width, den_df)


def _stack_rows(rows: Sequence[list[float]]) -> dict[str, Array]:
    """Return the table columns of `rows`."""
    columns = np.array(rows, dtype=float).reshape(-1, len(_COLUMN_NAMES)).T
    return dict(zip(_COLUMN_NAMES, columns, strict=True))


def compute_wilks_columns(
    result: SupportsResponses, df: Array, likelihood_ratios: Array, df_resid: Array, row_count: int
) -> dict[str, Array]:
    """Return the columns of Wilks' tests, given the statistics 2 (log L1 - log L0)."""
    return _stack_rows(
        [
            _run_wilks_test(ratio / row_count, term_df, result.equation_count, residual_df)
            if term_df > 0
            else [np.nan] * len(_COLUMN_NAMES)
            for term_df, ratio, residual_df in zip(df, likelihood_ratios, df_resid, strict=True)
        ]
    )


def compute_term_columns(result: SupportsResponses, anova_type: int, test: str) -> dict[str, Array]:
    """Return the df and the `test` of each term, and a last row for the residuals.

    For type 3, `result` must have sum-to-zero contrasts wherever the coding affects a test.
    """
    residual_factor = result.require_residual_factor("anova")
    spec, rows, df = result.spec, [], []
    basis_finder = ColumnBasisFinder(spec, result.joint_r_factor)
    term_by_column = spec.term_index_by_column
    response_columns = range(spec.column_count, spec.column_count + result.equation_count)
    for index, term in enumerate(spec.terms):
        is_own = term_by_column == index
        if anova_type == 1:
            is_excluded = term_by_column > index
        else:
            containing = [i for i, other in enumerate(spec.terms) if term.key < other.key]
            is_excluded = np.isin(term_by_column, containing if anova_type == 2 else [])
        columns = np.append(np.flatnonzero(~(is_own | is_excluded)), np.flatnonzero(is_own))
        kept_positions, rotated = basis_finder.find_basis(columns.tolist(), response_columns)
        effects = rotated[np.flatnonzero(is_own[columns[kept_positions]]), len(columns) : -1]
        df.append(len(effects))
        rows.append(_run_test(test, effects, residual_factor, result.df_resid))
    blank_row = [np.nan] * len(_COLUMN_NAMES)
    return {"df": np.array([*df, result.df_resid]), **_stack_rows([*rows, blank_row])}


def compute_nested_columns(
    results: Sequence[SupportsResponses], bases: Sequence[Array], test: str
) -> dict[str, Array]:
    """Return the `test` of each of `results` against the one before, with the last one's error.

    Each of `bases` spans one model in the whitened coordinates of the next.
    """
    largest = results[-1]
    residual_factor = largest.require_residual_factor("anova")
    rows = [[np.nan] * len(_COLUMN_NAMES)]
    for full, basis in zip(results[1:], bases, strict=True):
        effects = _compute_excess_effects(full, basis)
        rows.append(_run_test(test, effects, residual_factor, largest.df_resid))
    return {
        "df_resid": np.array([result.df_resid for result in results]),
        "df": np.append(np.nan, np.diff([result.rank for result in results])),
        **_stack_rows(rows),
    }


def run_overall_test(result: SupportsResponses, basis: Array) -> list[float]:
    """Return Hotelling and Lawley's statistic, two df and p-value against the submodel `basis`."""
    effects, residual_factor = (
        _compute_excess_effects(result, basis),
        result.require_residual_factor("f_test"),
    )
    return _run_test("hotelling", effects, residual_factor, result.df_resid)[1:]


def _compute_excess_effects(result: SupportsResponses, basis: Array) -> Array:
    """Return the effects orthogonal to `basis`, which is in whitened coordinates: shape (df, k)."""
    solution = result.solution
    effects = solution.kept_r @ result.equation_coefficients.T[solution.kept_columns]
    complement = np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]
    return np.asarray(complement.T @ effects)
