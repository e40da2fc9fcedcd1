"""Wald tests of linear functions, of subspaces, and of the whole regression."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from formreg.errors import check_fraction
from formreg.estimators.base import get_capability
from formreg.estimators.covariance_matrix import Covariance
from formreg.estimators.protocols import SupportsOutcomes, SupportsResponses, SupportsWald
from formreg.estimators.response import ResponseModel
from formreg.estimators.submodels import ColumnBasisFinder, ColumnIndices
from formreg.numerics.arrays import Array, solve_upper
from formreg.numerics.distributions import (
    compute_f_p_value,
    compute_t_critical_value,
    compute_t_p_value,
)
from formreg.postestimation.hypothesis.manova import run_overall_test
from formreg.tables.blocks import DocumentBlock, Text
from formreg.tables.document import Document
from formreg.tables.journal_notation import format_journal_p_value, typeset_numbers
from formreg.tables.number_format import format_number, format_p_value


@dataclass(frozen=True, repr=False)
class FTest(Document):
    """The result of an F test.

    Attributes
    ----------
    statistic : float
        The F statistic. If `df2` is infinite, it is the chi-squared statistic divided by `df1`.
    df1 : int
        Numerator degrees of freedom.
    df2 : float
        Denominator degrees of freedom, which are infinite if the dispersion is known.
    p_value : float
        The upper tail probability.
    heading : str
        Text printed above the test.
    notes : sequence of str
        Notes printed below the test.

    Examples
    --------
    >>> import formreg as fr
    >>> data = {"x": [1, 2, 3, 4, 5], "y": [1.2, 1.9, 3.2, 3.8, 5.1]}
    >>> test = fr.lm("y ~ x", data).f_test
    >>> round(test.statistic, 1), test.df1, test.df2
    (229.5, 1, 3)
    """

    statistic: float
    df1: int
    df2: float
    p_value: float
    heading: str = ""
    notes: Sequence[str] = ()

    @classmethod
    def create_from_chi_squared(
        cls, chi_squared: float, df1: int, df2: float, heading: str = "", notes: Sequence[str] = ()
    ) -> FTest:
        """Create the test whose statistic is ``chi_squared / df1``.

        Parameters
        ----------
        chi_squared : float
            The Wald statistic.
        df1 : int
            Numerator degrees of freedom. If it is 0, the statistic is NaN.
        df2 : float
            Denominator degrees of freedom; infinity gives a chi-squared test.
        heading : str, default ""
            Text printed above the test.
        notes : sequence of str, default ()
            Notes printed below the test.

        Returns
        -------
        FTest

        Examples
        --------
        >>> FTest.create_from_chi_squared(8.0, 2, 10).statistic
        4.0
        """
        statistic = chi_squared / df1 if df1 else np.nan
        p_value = float(compute_f_p_value(statistic, df1, df2))
        return cls(statistic, df1, df2, p_value, heading, notes)

    def format_line(self) -> str:
        """Format the test as one line, in the notation of R's summary.

        Returns
        -------
        str

        Examples
        --------
        >>> FTest.create_from_chi_squared(8.0, 2, 10).format_line()
        'F-statistic: 4 on 2 and 10 DF,  p-value: 0.05292'
        """
        p_value = format_p_value(self.p_value, 4, "NaN")
        if np.isinf(self.df2):
            chi_squared = format_number(self.statistic * self.df1)
            return f"Chi-squared: {chi_squared} on {self.df1} DF,  p-value: {p_value}"
        statistic, df2 = format_number(self.statistic), f"{round(self.df2, 2):.12g}"
        return f"F-statistic: {statistic} on {self.df1} and {df2} DF,  p-value: {p_value}"

    def build_blocks(self) -> list[DocumentBlock]:
        """Return the heading, the test and the notes."""
        lines = [*self.heading.splitlines(), format_journal_test(self)]
        journal_form = list(map(Text, lines))
        body = Text(f"{self.heading}\n{self.format_line()}".strip(), "code", journal_form)
        return [body, *(Text(note, "note") for note in self.notes)]


def format_journal_test(test: FTest) -> str:
    """Return `test` in journal notation, such as "F(2, 10) = 4, p = 0.053"."""
    name, statistic = f"F({test.df1}, {round(test.df2, 2):.12g})", test.statistic
    if np.isinf(test.df2):
        name, statistic = f"χ²({test.df1})", test.statistic * test.df1
    p_value = format_journal_p_value(test.p_value, "NaN")
    relation = "" if p_value.startswith("<") else "= "
    return f"{name} = {typeset_numbers(format_number(statistic))}, p {relation}{p_value}"


class LinearEstimates(NamedTuple):
    """The estimates of k linear functions, with their standard errors and degrees of freedom."""

    values: Array
    standard_errors: Array
    df: Array


class WaldStatistics(NamedTuple):
    """For each hypothesis, its F statistic times its numerator df, and its denominator df."""

    chi_squared: Array
    denominator_df: Array

    @classmethod
    def stack_tests(cls, tests: Iterable[tuple[float, float]]) -> WaldStatistics:
        """Return the statistics from one (chi-squared, denominator df) for each hypothesis."""
        return cls(*np.array(list(tests), dtype=float).reshape(-1, 2).T)


def estimate_linear_functions(result: SupportsWald, functions: Array) -> LinearEstimates:
    """Estimate each row of `functions`, of shape (k, columns); NaN where it is not estimable."""
    values, whitened_functions, is_estimable = result.estimate_contrasts(functions)
    standard_errors = result.covariance.compute_standard_errors(whitened_functions)
    return LinearEstimates(
        np.where(is_estimable, values, np.nan),
        np.where(is_estimable, standard_errors, np.nan),
        result.covariance.compute_contrast_df(whitened_functions),
    )


def compute_wald_limits(
    estimates: Array, standard_errors: Array, df: Array | float, level: float
) -> tuple[Array, Array]:
    """Return the lower and upper limits of the t intervals at the confidence `level`."""
    half_widths = compute_t_critical_value(level, df) * standard_errors
    return estimates - half_widths, estimates + half_widths


def compute_t_columns(
    estimates: Array, standard_errors: Array, df: Array | float, level: float
) -> dict[str, Array]:
    """Return the table columns for t tests of zero and for Wald intervals at `level`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        statistics = estimates / standard_errors
    lower, upper = compute_wald_limits(estimates, standard_errors, df, level)
    return {
        "estimate": estimates,
        "se": standard_errors,
        "statistic": statistics,
        "p_value": compute_t_p_value(statistics, df),
        "lower": lower,
        "upper": upper,
    }


def compute_coefficient_tests(result: SupportsWald, level: float = 0.95) -> dict[str, Array]:
    """Return `compute_t_columns` for the coefficients, with a "df" column if their df differ."""
    check_fraction("level", level)
    estimates, standard_errors = result.coefficients, result.standard_errors
    if not result.covariance.has_variable_df:
        return compute_t_columns(estimates, standard_errors, result.covariance.df, level)
    df = result.covariance.compute_contrast_df(result.whitened_coefficients)
    leading_columns = {
        "estimate": estimates,
        "se": standard_errors,
        "df": np.where(np.isnan(estimates), np.nan, df),
    }
    return leading_columns | compute_t_columns(estimates, standard_errors, df, level)


def compute_extra_parameter_tests(result: SupportsWald, level: float = 0.95) -> dict[str, Array]:
    """Return `compute_t_columns` for the parameters that are not coefficients."""
    extra, covariance = slice(len(result.coefficients), None), result.covariance
    standard_errors = covariance.compute_standard_errors(result.whitened_parameters[extra])
    return compute_t_columns(result.parameters[extra], standard_errors, covariance.df, level)


@np.errstate(over="ignore")
def exponentiate_columns(response: ResponseModel, columns: dict[str, Array]) -> dict[str, Array]:
    """Return `columns` with the estimate and its limits as ratios, if the link allows that."""
    response.require_ratio_link()
    return columns | {name: np.exp(columns[name]) for name in ("estimate", "lower", "upper")}


def format_inference_notes(fit: SupportsWald, level: float) -> list[str]:
    """Return notes on the confidence `level`, the covariance and any problems of `fit`."""
    warnings = [f"Warning: {problem}" for problem in fit.list_problems()]
    return [f"Confidence level: {level:.4g}.", *fit.covariance.notes, *warnings]


def get_statistic_letter(df: Array | float) -> str:
    """Return "t" if any of `df` is finite, and "z" otherwise."""
    return "t" if np.isfinite(df).any() else "z"


def compute_wald_statistic(
    result: SupportsWald, whitened_functions: Array, deviations: Array
) -> tuple[float, float]:
    """Return the chi-squared statistic and the denominator df for k independent functions.

    `whitened_functions` has shape (k, rank). `deviations` are their estimates minus their values
    under the hypothesis.
    """
    directions, r = np.linalg.qr(whitened_functions.T)
    whitened_deviations = solve_upper(r, deviations, transposed=True)
    chi_squared = result.covariance.compute_wald_statistic(directions, whitened_deviations)
    return _apply_denominator_df(result.covariance, chi_squared, whitened_functions)


def _apply_denominator_df(
    covariance: Covariance, chi_squared: float, whitened_functions: Array
) -> tuple[float, float]:
    """Return `chi_squared` with any small-sample scaling, and the denominator df of its test."""
    if not len(whitened_functions):
        return chi_squared, covariance.df
    df, factor = covariance.compute_joint_df(whitened_functions)
    return factor * chi_squared, df


def compute_subspace_wald_statistic(
    result: SupportsWald, basis: Array, effects: Array
) -> tuple[float, float]:
    """Return the chi-squared statistic and denominator df for `effects` lying in a subspace.

    `basis` spans the subspace. It has shape (rank, k) and full column rank.
    """
    complement = np.linalg.qr(basis, mode="complete")[0][:, basis.shape[1] :]
    if outcome_result := get_capability(result, SupportsOutcomes):
        return _test_all_equations(outcome_result, complement)
    chi_squared = result.covariance.compute_wald_statistic(complement, effects @ complement)
    return _apply_denominator_df(result.covariance, chi_squared, complement.T)


def _test_all_equations(result: SupportsOutcomes, directions: Array) -> tuple[float, float]:
    """Return the Wald test that no equation has an effect along the whitened `directions`.

    `directions` has shape (the design's rank, count).
    """
    solution, selector = result.solution, np.eye(result.equation_count)
    functions = directions.T @ solution.rotated_r[: solution.rank, : solution.column_count]
    values, whitened_functions, _ = result.estimate_shifted_functions(
        np.kron(selector[:1] if result.shares_slopes else selector, functions)
    )
    return compute_wald_statistic(result, whitened_functions, values)


def compute_submodel_wald_statistics(
    result: SupportsWald, models: Sequence[ColumnIndices]
) -> WaldStatistics:
    """Test each of `models` against the whole of `result`."""
    spec = result.spec
    if result.solution.rank == spec.column_count:
        whitened, coefficients = result.whitened_coefficients, result.coefficients
        column_by_coefficient = result.coefficient_labels.columns
        omitted_sets = (~np.isin(column_by_coefficient, list(columns)) for columns in models)
        return WaldStatistics.stack_tests(
            compute_wald_statistic(result, whitened[omitted], coefficients[omitted])
            for omitted in omitted_sets
        )
    basis_finder = ColumnBasisFinder(spec, result.solution.r_factor)
    coordinates = get_whitened_columns(result, shifted=spec.formula.rhs.intercept)
    effects, tests = coordinates[:, spec.column_count], []
    for columns in models:
        basis_columns = np.array(columns, np.intp)[basis_finder.find_basis(columns)[0]]
        basis = coordinates[:, basis_columns]
        tests.append(compute_subspace_wald_statistic(result, basis, effects))
    return WaldStatistics.stack_tests(tests)


def compute_sequential_wald_statistics(result: SupportsWald, ranks: Array) -> Array:
    """Return the chi-squared statistic of the effects between consecutive `ranks`.

    Later effects are not assumed to be zero.
    """
    spans = starmap(slice, pairwise(ranks))
    if outcome_result := get_capability(result, SupportsOutcomes):
        axes = np.eye(result.solution.rank)
        return np.array([_test_all_equations(outcome_result, axes[:, span])[0] for span in spans])
    coordinates = get_whitened_columns(result, shifted=result.spec.formula.rhs.intercept)
    effects = coordinates[:, result.spec.column_count]
    return np.array([result.covariance.compute_wald_statistic(s, effects[s]) for s in spans])


def get_whitened_columns(result: SupportsWald, shifted: bool) -> Array:
    """Return the design columns, then the response, in whitened coordinates, with `rank` rows.

    If `shifted`, each column is measured from its shift, as in the R factor.
    """
    top_rows = result.solution.rotated_r[: result.solution.rank]
    if shifted:
        return top_rows
    ones_column = top_rows[:, : result.spec.constant_column_count].sum(axis=1)
    return np.asarray(top_rows + np.outer(ones_column, result.solution.r_factor.shift))


def compute_overall_test(result: SupportsWald) -> FTest:
    """Return the Wald test that every coefficient but the constant is zero."""
    constant, covariance = result.constant_coordinates, result.covariance
    df1, outcome_result = result.df_null - result.df_resid, get_capability(result, SupportsOutcomes)
    if outcome_result:
        df1 = result.solution.rank - (constant is not None)
        df1 *= 1 if outcome_result.shares_slopes else outcome_result.equation_count
    if covariance.meat_factor is None and not (covariance.has_variable_df or outcome_result):
        df2 = covariance.df
        with np.errstate(divide="ignore", invalid="ignore"):
            chi_squared = float(np.square(np.divide(result.explained_norm, covariance.scale)))
    else:
        basis = np.zeros((result.solution.rank, 0)) if constant is None else constant[:, None]
        multivariate = get_capability(result, SupportsResponses)
        # The likelihood is finite unless the residual covariance is singular.
        if multivariate and df1 and not result.uses_wald_tests and np.isfinite(multivariate.aic):
            statistic, _, df2, p_value = run_overall_test(multivariate, basis)
            return FTest(float(statistic), df1, df2, p_value)
        chi_squared, df2 = compute_subspace_wald_statistic(result, basis, result.solution.effects)
    return FTest.create_from_chi_squared(chi_squared, df1, df2)
