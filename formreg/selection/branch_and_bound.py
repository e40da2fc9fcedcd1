"""Branch-and-bound search for the submodel of each size with the lowest objective."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from formreg.estimators.linear.submodels import LinearSubmodelEvaluator
from formreg.estimators.submodels import SubmodelStatistics
from formreg.numerics.arrays import Array, compute_norms, invert_upper
from formreg.numerics.solvers.subset_search import SubsetSearch
from formreg.numerics.ties import TIE_TOLERANCE, merge_near_ties
from formreg.postestimation.hypothesis import term_tests
from formreg.selection.criteria import require_fitted_submodels
from formreg.selection.scope import SearchScope, TermIndices

# The search by columns sweeps the inverse cross-products, which loses about log10(VIF) digits.
_MAX_VIF = 1e7
# Above this many columns, search by terms if there are few term subsets per column: a few wide
# terms have fewer subsets than their columns would take sweeps.
_SMALL_COLUMN_COUNT = 100
_MIN_SUBSETS_PER_COLUMN = 10


class _EvaluatedModel(NamedTuple):
    """A model with its size (the rank without the intercept) and its objective."""

    terms: TermIndices
    size: int
    objective: float


class BranchAndBound:
    """A search of the hierarchical submodels of `scope`, up to `max_size`.

    `report_progress` receives each newly finished fraction of the search, and returns False to
    stop it.
    """

    def __init__(
        self, scope: SearchScope, max_size: int, report_progress: Callable[[float], bool]
    ) -> None:
        self._scope = scope
        self._max_size = max_size
        self._report_progress = report_progress
        self._incumbents: dict[int, _EvaluatedModel] = {}

    def run_search(self) -> bool:
        """Run the search, and return whether it finished."""
        if inverse_and_effects := self._invert_r_factor():
            return self._search_by_columns(*inverse_and_effects)
        return self._search_by_terms()

    def get_models_by_size(self) -> dict[int, TermIndices]:
        """Return the best model found for each size, in increasing order of size."""
        return {size: sorted(self._incumbents[size].terms) for size in sorted(self._incumbents)}

    def _invert_r_factor(self) -> tuple[Array, Array] | None:
        """Return R⁻¹ for unit-norm columns and the effects Q'y, both without the intercept.

        Return None if the search by columns does not apply. It needs a linear model of full rank
        that is well conditioned and whose terms share no columns.
        """
        scope = self._scope
        start, stop = len(scope.intercept_columns), scope.spec.column_count
        if stop > max(2 ** len(scope.terms) // _MIN_SUBSETS_PER_COLUMN, _SMALL_COLUMN_COUNT):
            return None
        if not (
            isinstance(scope.submodels, LinearSubmodelEvaluator)
            and scope.has_disjoint_terms
            and scope.fit.rank == stop
        ):
            return None
        r = scope.submodels.r_factor.r
        design_factor = r[start:stop, start:stop]
        inverse = invert_upper(design_factor / compute_norms(design_factor))
        max_vif = compute_norms(inverse, axis=1).max() ** 2
        return (inverse, r[start:stop, stop]) if max_vif < _MAX_VIF else None

    def _search_by_columns(self, inverse: Array, effects: Array) -> bool:
        """Search by sweeping columns, given the `inverse` of R and the `effects` Q'y."""
        scope = self._scope
        term_by_column = scope.spec.term_index_by_column[len(scope.intercept_columns) :]
        # Entry [i, j] is True if term i can be present only together with term j.
        term_dependencies = np.eye(len(scope.terms), dtype=bool)
        for term, margins in enumerate(scope.margins):
            if margins:
                term_dependencies[term, margins] = True
        search = SubsetSearch(
            inverse @ inverse.T,
            inverse @ effects,
            scope.fit.deviance,
            term_dependencies[term_by_column[:, None], term_by_column],
            np.array([term in scope.required_terms for term in term_by_column.tolist()]),
            self._max_size,
        )
        # A size that no model has would keep an infinite bound, and prevent all pruning.
        search.best_rss[~self._find_attainable_sizes(len(term_by_column))] = -np.inf
        is_complete = search.search_subsets(self._report_progress)
        for size in np.flatnonzero(np.isfinite(search.best_rss)).tolist():
            terms = list(set(term_by_column[search.best_subsets[size]].tolist()))
            self._incumbents[size] = _EvaluatedModel(terms, size, search.best_rss[size])
        return is_complete

    def _find_attainable_sizes(self, column_count: int) -> Array:
        """Return a mask, shape (column_count + 1,), of the subset sums of the terms' widths.

        The hierarchy may exclude some of these sizes too.
        """
        scope = self._scope
        size_bits = 1 << sum(len(scope.columns_by_term[term]) for term in scope.required_terms)
        for term in set(scope.initial_model) - set(scope.required_terms):
            size_bits |= size_bits << len(scope.columns_by_term[term])
        return np.array([bool(size_bits >> size & 1) for size in range(column_count + 1)])

    def _search_by_terms(self) -> bool:
        """Search by branching on terms, which applies to any kind of fit.

        A node is the set of models between a `lower` and an `upper` set of terms. The objective of
        `upper` is a lower bound for the node.
        """
        scope = self._scope
        self._initialize_greedily()
        greedy_terms = [
            term for size in sorted(self._incumbents) for term in self._incumbents[size].terms
        ]
        branching_order = list(dict.fromkeys([*greedy_terms, *scope.initial_model]))
        root = self._evaluate_model(scope.required_terms), self._evaluate_model(scope.initial_model)
        stack = [(*root, 1.0)]
        while stack:
            lower, upper, fraction = stack.pop()
            if self._can_improve(lower, upper):
                free_terms = set(upper.terms).difference(lower.terms)
                term = next(filter(free_terms.__contains__, branching_order))
                without_term = [
                    other
                    for other in upper.terms
                    if other != term and term not in scope.margins[other]
                ]
                with_term = sorted({*lower.terms, term, *scope.margins[term]})
                stack.append((lower, self._evaluate_model(without_term), fraction / 2))
                stack.append((self._evaluate_model(with_term), upper, fraction / 2))
                fraction = 0.0
            if not self._report_progress(fraction):
                break
        return not stack

    def _can_improve(self, lower: _EvaluatedModel, upper: _EvaluatedModel) -> bool:
        """Return whether a model between `lower` and `upper` could replace an incumbent."""
        bound = upper.objective + TIE_TOLERANCE * abs(upper.objective)
        sizes = range(lower.size + 1, min(upper.size, self._max_size) + 1)
        return any(bound < self._get_incumbent(size).objective for size in sizes)

    def _initialize_greedily(self) -> None:
        """Set initial incumbents by forward selection, then by backward elimination."""
        scope = self._scope
        passes = [(scope.required_terms, True)]
        if scope.fit.total_rank <= scope.max_rank:
            passes.append((scope.initial_model, False))
        for model, is_forward in passes:
            while True:
                drops = [] if is_forward else scope.list_droppable_terms(model)
                adds = scope.list_addable_terms(model) if is_forward else []
                models = [
                    model,
                    *([term for term in model if term != drop] for drop in drops),
                    *([*model, add] for add in adds),
                ]
                statistics = scope.evaluate_neighbors(model, drops, adds)
                current, *neighbors = self._update_incumbents(models, statistics)
                is_at_max_size = is_forward and current.size >= self._max_size
                if not neighbors or is_at_max_size or not self._report_progress(0.0):
                    break
                objectives = np.array([neighbor.objective for neighbor in neighbors])
                model = neighbors[merge_near_ties(objectives).argmin()].terms

    def _evaluate_model(self, model: TermIndices) -> _EvaluatedModel:
        """Evaluate `model`, and make it the incumbent of its size if it is better."""
        statistics = self._scope.submodels.evaluate_models([self._scope.list_columns(model)])
        return self._update_incumbents([model], statistics)[0]

    def _get_incumbent(self, size: int) -> _EvaluatedModel:
        """Return the best model of `size` so far, or a placeholder with an infinite objective."""
        return self._incumbents.get(size) or _EvaluatedModel([], size, math.inf)

    def _update_incumbents(
        self, models: list[TermIndices], statistics: SubmodelStatistics
    ) -> list[_EvaluatedModel]:
        """Store each of `models` that is the best of its size, and return all as evaluated.

        Of two models with the same objective, the one with fewer terms is better.
        """
        require_fitted_submodels(self._scope.fit, statistics)
        design_ranks = self._scope.fit.convert_to_design_ranks(statistics.rank)
        sizes = (design_ranks - self._scope.base_rank).tolist()
        objectives = term_tests.get_objective(self._scope.fit, statistics).tolist()
        candidates = list(map(_EvaluatedModel, models, sizes, objectives, strict=True))
        for candidate in candidates:
            incumbent = self._get_incumbent(candidate.size)
            if math.isclose(candidate.objective, incumbent.objective, rel_tol=TIE_TOLERANCE):
                is_better = len(candidate.terms) < len(incumbent.terms)
            else:
                is_better = candidate.objective < incumbent.objective
            if is_better and candidate.size <= self._max_size:
                self._incumbents[candidate.size] = candidate
        return candidates
