"""The ANOVA table of a model with error strata."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from formreg.design.spec import DesignSpec
from formreg.errors import format_list
from formreg.estimators.strata.covariance import StrataCovariance
from formreg.estimators.strata.solver import StrataAnalysis
from formreg.estimators.submodels import ColumnBasisFinder
from formreg.numerics.arrays import Array
from formreg.numerics.distributions import compute_f_p_value
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.tables.table import Table

_TITLES: dict[str, str | None] = {
    "stratum": "Stratum",
    "den_df": "Den. Df",
    "statistic": "F value",
    "p_value": "Pr(>F)",
}
_SPHERICITY_TITLES = {"epsilon_gg": "GG eps", "p_value_gg": "Pr(>F[GG])"}


class _Row(NamedTuple):
    """A row of the table. The fields after `label` are its columns."""

    label: str
    stratum: str
    df: int
    den_df: float = math.nan
    sum_sq: float = math.nan
    mean_sq: float = math.nan
    statistic: float = math.nan
    p_value: float = math.nan
    epsilon_gg: float = math.nan
    p_value_gg: float = math.nan


def build_strata_table(
    spec: DesignSpec,
    solution: LeastSquaresSolution,
    analysis: StrataAnalysis,
    covariance: StrataCovariance,
    anova_type: int,
    heading: str,
    notes: Sequence[str],
) -> Table:
    """Return the test of each term and then the residuals, stratum by stratum."""
    strata, aliased_terms = analysis.strata, []
    coordinates = _get_whitened_coordinates(spec, solution)
    rows_by_stratum: list[list[_Row]] = [[] for _ in strata]
    all_directions = _iterate_term_directions(spec, solution, coordinates, anova_type)
    for term, directions, epsilon in zip(
        spec.terms, all_directions, analysis.epsilons, strict=True
    ):
        if not (df := directions.shape[1]):
            aliased_terms.append(term.label)
            continue
        involved = np.flatnonzero(covariance.compute_stratum_loadings(directions.T).any(axis=0))
        effects = coordinates[:, spec.column_count] @ directions
        sum_sq = float(effects @ effects)
        statistic = covariance.compute_wald_statistic(directions, effects) / df
        den_df = covariance.compute_joint_df(directions.T)[0]
        correction = epsilon if len(involved) == 1 else math.nan
        row = _Row(
            label=term.label,
            stratum=" + ".join(strata[index].label for index in involved),
            df=df,
            den_df=den_df,
            sum_sq=sum_sq,
            mean_sq=sum_sq / df,
            statistic=statistic,
            p_value=compute_f_p_value(statistic, df, den_df),
            epsilon_gg=correction,
            p_value_gg=compute_f_p_value(statistic, correction * df, correction * den_df),
        )
        rows_by_stratum[involved[0]].append(row)

    rows, notes = [], list(notes)
    for stratum, term_rows in zip(strata, rows_by_stratum, strict=True):
        rows += term_rows
        if stratum.df_resid:
            row = _Row("Residuals", stratum.label, stratum.df_resid)
            rows.append(row._replace(sum_sq=stratum.rss, mean_sq=stratum.mean_square))
    if aliased_terms:
        notes.append(f"Aliased with other terms, and so not tested: {format_list(aliased_terms)}.")
    has_epsilon = not all(math.isnan(row.epsilon_gg) for row in rows)
    if has_epsilon:
        notes.append("GG: Greenhouse-Geisser correction for departure from sphericity.")
    titles = _TITLES | (_SPHERICITY_TITLES if has_epsilon else dict.fromkeys(_SPHERICITY_TITLES))
    columns = dict(zip(_Row._fields, zip(*rows, strict=True), strict=True))
    labels = columns.pop("label")
    return Table(columns, labels, heading, notes, titles=titles)


def _get_whitened_coordinates(spec: DesignSpec, solution: LeastSquaresSolution) -> Array:
    """Return [X y] in whitened coordinates, shifted only if an intercept absorbs the shift."""
    r_factor = replace(solution.r_factor, r=solution.rotated_r[: solution.rank])
    return (r_factor if spec.formula.rhs.intercept else r_factor.remove_shift()).r


def _iterate_term_directions(
    spec: DesignSpec, solution: LeastSquaresSolution, coordinates: Array, anova_type: int
) -> Iterator[Array]:
    """Yield an orthonormal basis, shape (rank, df), of the effects that each term's test uses."""
    term_by_column = spec.term_index_by_column
    basis_finder = ColumnBasisFinder(spec, solution.r_factor)
    for term_index, term in enumerate(spec.terms):
        if anova_type == 1:
            yield np.eye(solution.rank)[:, term_by_column[solution.kept_columns] == term_index]
            continue
        excluded_terms = [term_index]
        if anova_type == 2:
            excluded_terms += [i for i, other in enumerate(spec.terms) if term.key < other.key]
        base_columns = np.flatnonzero(~np.isin(term_by_column, excluded_terms))
        columns = np.append(base_columns, np.flatnonzero(term_by_column == term_index))
        independent = basis_finder.find_basis(columns.tolist())[0]
        basis = np.linalg.qr(coordinates[:, columns[independent]])[0]
        yield basis[:, independent >= len(base_columns)]
