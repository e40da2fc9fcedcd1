"""Single-term deletions from and additions to a model, for drop1, add1 and stepwise search."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formreg.errors import OptionError
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsLikelihood, SupportsResponses, SupportsWald
from formreg.estimators.submodels import SubmodelStatistics, remove_indices
from formreg.numerics.arrays import Array
from formreg.postestimation.hypothesis import term_tests
from formreg.postestimation.hypothesis.manova import compute_wilks_columns
from formreg.postestimation.hypothesis.wald import WaldStatistics, compute_submodel_wald_statistics
from formreg.selection.scope import SearchScope, TermIndices, TermsArgument
from formreg.tables.table import Table

# The index of the move that leaves the model unchanged.
NO_MOVE = 0


@dataclass(frozen=True)
class CandidateMoves:
    """The models that differ from `model` by one term in `drops` or `adds`.

    Every array is indexed by move: `NO_MOVE`, then each deletion, then each addition.
    """

    scope: SearchScope
    model: TermIndices
    drops: list[int]
    adds: list[int]

    @property
    def move_count(self) -> int:
        """The number of moves, including `NO_MOVE`."""
        return 1 + len(self.drops) + len(self.adds)

    @cached_property
    def statistics(self) -> SubmodelStatistics:
        """The rank, deviance and log-likelihood after each move."""
        return self.scope.evaluate_neighbors(self.model, self.drops, self.adds)

    def format_move(self, move: int) -> str:
        """Return the label of `move`, such as "- x", "+ x:z" or "<none>"."""
        if move == NO_MOVE:
            return "<none>"
        term = self.scope.terms[[*self.drops, *self.adds][move - 1]]
        return f"{'-' if move <= len(self.drops) else '+'} {term.label}"

    def apply_move(self, move: int) -> TermIndices:
        """Return the model that results from `move`."""
        if move == NO_MOVE:
            return self.model
        if move <= len(self.drops):
            return remove_indices(self.model, [self.drops[move - 1]])
        return [*self.model, self.adds[move - 1 - len(self.drops)]]

    @cached_property
    def is_addition(self) -> Array:
        """Whether each move adds a term."""
        return np.arange(self.move_count) > len(self.drops)

    @cached_property
    def df_resid(self) -> Array:
        """The residual degrees of freedom after each move."""
        return round(self.scope.observation_count) - self.statistics.rank

    @cached_property
    def has_valid_rank(self) -> Array:
        """Whether each move leaves enough residual df to evaluate a criterion."""
        return self.statistics.rank <= self.scope.max_rank

    @cached_property
    def df(self) -> Array:
        """The absolute change in rank of each move. NaN for `NO_MOVE`."""
        df: Array = np.abs(self.statistics.rank - float(self.statistics.rank[NO_MOVE]))
        df[NO_MOVE] = np.nan
        return df

    @cached_property
    def objective_decrease(self) -> Array:
        """The decrease in the objective from the reduced to the full model of each move."""
        fit = self.scope.fit
        objectives = term_tests.get_objective(fit, self.statistics)
        reduced_objectives = np.where(self.is_addition, objectives[NO_MOVE], objectives)
        decreases = term_tests.compute_objective_decrease(
            fit, reduced_objectives, objectives[self._full_model_indices]
        )
        decreases[NO_MOVE] = np.nan
        return np.where(self.df == 0, 0.0, decreases)

    @cached_property
    def _full_model_indices(self) -> Array:
        """The index of the larger of the two models that each move connects."""
        return np.where(self.is_addition, np.arange(self.move_count), NO_MOVE)

    @property
    def aic(self) -> Array:
        """The AIC after each move; NaN without a likelihood."""
        result = get_capability(self.scope.fit, SupportsLikelihood)
        if result is None:
            return np.full(self.move_count, np.nan)
        return result.compute_information_criterion(2, self.statistics)

    @cached_property
    def tests(self) -> dict[str, Array]:
        """The table columns of each move's partial test, within the larger of its two models."""
        fit, df, decrease = self.scope.fit, self.df, self.objective_decrease
        if fit.uses_wald_tests:
            return term_tests.compute_term_tests(fit, df, *self._compute_wald_statistics())
        if term_tests.uses_chi_squared(fit):
            return term_tests.compute_term_tests(fit, df, decrease, np.inf)
        df_resid = self.df_resid[self._full_model_indices]
        if multivariate := get_capability(fit, SupportsResponses):
            row_count = self.scope.row_counts.used_count
            return compute_wilks_columns(multivariate, df, decrease, df_resid, row_count)
        deviances = self.statistics.deviance[self._full_model_indices]
        dispersions = deviances / np.where(df_resid > 0, df_resid, np.nan)
        chi_squared = term_tests.scale_deviance_change(decrease, dispersions)
        return term_tests.compute_term_tests(fit, df, chi_squared, df_resid)

    def _compute_wald_statistics(self) -> WaldStatistics:
        """Compute each move's Wald statistic and denominator df, within the larger model."""
        current_fit = self.scope.fit_model_by_subspace(self.model)
        full_fits = [current_fit] * len(self.drops)
        full_fits += [self.scope.fit_model_by_subspace([*self.model, term]) for term in self.adds]
        tests = [(np.nan, np.nan)]
        for fit, term in zip(full_fits, [*self.drops, *self.adds], strict=True):
            other_terms = [other for other in fit.spec.terms if other != self.scope.terms[term]]
            reduced_columns = fit.spec.find_spanning_columns(other_terms)
            tests += zip(*compute_submodel_wald_statistics(fit, [reduced_columns]), strict=True)
        return WaldStatistics.stack_tests(tests)

    def build_table(self, heading: str) -> Table:
        """Build the drop1 or add1 table, with one row per move."""
        fit = self.scope.fit
        if multivariate := get_capability(fit, SupportsResponses):
            multivariate.require_residual_factor("a test of terms")
        term_labels = [self.scope.terms[term].label for term in (*self.drops, *self.adds)]
        columns = {
            "df": self.df,
            "sum_sq": self.objective_decrease,
            term_tests.get_deviance_name(fit): self.statistics.deviance,
            "aic": self.aic,
            **self.tests,
        }
        notes = [
            *self.scope.describe_excluded_rows(),
            *term_tests.get_wald_notes(fit),
            *term_tests.get_refit_notes(fit),
            *term_tests.explain_blank_cells(
                fit, self.df, self.objective_decrease, self.tests["p_value"]
            ),
        ]
        return Table(
            term_tests.select_available_columns(fit, columns),
            [self.format_move(NO_MOVE), *term_labels],
            f"{heading}\n\nModel: {self.scope.build_formula(self.model)}",
            notes,
            titles=term_tests.get_column_titles(fit),
        )


def build_drop1_table(fit: SupportsWald, protect_powers: bool) -> Table:
    """Build the table of single-term deletions from `fit` that preserve the hierarchy."""
    scope = SearchScope(fit.keep_shape_fixed(), None, None, protect_powers)
    drops = scope.list_droppable_terms(scope.initial_model)
    moves = CandidateMoves(scope, scope.initial_model, drops, [])
    return moves.build_table("Single term deletions")


def build_add1_table(fit: SupportsWald, scope_terms: TermsArgument, protect_powers: bool) -> Table:
    """Build the table of single-term additions to `fit` from `scope_terms`."""
    scope = SearchScope(fit.keep_shape_fixed(), scope_terms, None, protect_powers)
    adds = scope.list_addable_terms(scope.initial_model)
    if not adds:
        raise OptionError(
            "scope has no term that can be added to the model. Specify one, as in '~ . + z'."
        )
    moves = CandidateMoves(scope, scope.initial_model, [], adds)
    return moves.build_table("Single term additions")
