"""Best-subsets selection over whole terms, subject to the hierarchy of terms."""

import math
import time
from dataclasses import dataclass
from typing import Literal

import numpy as np

from formreg.design.sample import Sample
from formreg.errors import FitError, OptionError, check_choice, check_count, emit_warning
from formreg.estimators.base import get_capability
from formreg.estimators.protocols import SupportsSumsOfSquares, SupportsWald
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.parallel import serial_blas
from formreg.postestimation.hypothesis import term_tests
from formreg.progress import ProgressBar
from formreg.selection.branch_and_bound import BranchAndBound
from formreg.selection.criteria import (
    CRITERION_TITLES,
    CriterionEvaluator,
    SubsetCriterion,
    check_criterion,
)
from formreg.selection.scope import SearchScope, TermIndices, TermsArgument
from formreg.tables.table import Table

SUBSET_CRITERIA = ("aic", "bic", "cp", "adj_r2")
_TIME_LIMIT_NOTE = "The search stopped at its time limit, so these models are not proven best."
_R2_BASELINE_NOTE = "R² is about the mean in every row, even for a model with no constant."


@dataclass(frozen=True)
class BestSubsetsSearch:
    """The validated arguments of `best_subsets`, and of `best`: `size` if set, else `criterion`."""

    max_size: int | None
    keep: TermsArgument
    protect_powers: bool
    time_limit: float | None
    criterion: SubsetCriterion = "bic"
    size: int | None = None

    def __post_init__(self) -> None:
        if self.criterion is not None:
            check_choice("criterion", self.criterion, SUBSET_CRITERIA)
        if self.max_size is not None:
            check_count("max_size", self.max_size, 1)
        if self.time_limit is not None and not (
            isinstance(self.time_limit, int | float) and self.time_limit > 0
        ):
            raise OptionError(
                f"time_limit must be a positive number of seconds, not {self.time_limit!r}."
            )

    @property
    def description(self) -> str:
        """A phrase that names the search, such as "best subsets by BIC"."""
        if self.size is not None:
            return f"best subsets of size {self.size}"
        return f"best subsets by {CRITERION_TITLES[self.criterion]}"

    def list_candidate_terms(self, fit: SupportsWald) -> tuple[Term, ...]:
        """Return no terms: this search only drops them."""
        return ()

    def repeat_search(self, fit: SupportsWald, full_sample: Sample) -> SupportsWald:
        """Return the model selected from `fit`. This search does not need `full_sample`."""
        return BestSubsetsResult(self, fit).fit_selected_model(self)


class BestSubsetsResult:
    """The best submodel of `fit` for each size, which is the rank without the intercept.

    The constructor runs the search, unless `models_by_size` supplies its result. After a search,
    `proven` is False if the time limit stopped it.
    """

    def __init__(
        self,
        options: BestSubsetsSearch,
        fit: SupportsWald,
        models_by_size: dict[int, TermIndices] | None = None,
    ) -> None:
        if not fit.spec.terms:
            raise OptionError(f"best_subsets needs terms, but '{fit.spec.formula}' has no terms.")
        self._scope = scope = SearchScope(fit, None, options.keep, options.protect_powers)
        if models_by_size is None:
            models_by_size, self.proven = _search_subsets(scope, options)
        self.models_by_size = models_by_size
        self._statistics = scope.submodels.evaluate_models(
            [scope.list_columns(model) for model in models_by_size.values()]
        )
        self._criteria = CriterionEvaluator(scope)

    def build_table(self) -> Table:
        """Build the table of the terms and criteria of the best model of each positive size."""
        scope, statistics = self._scope, self._statistics
        criteria: tuple[SubsetCriterion | Literal["r2"], ...] = ("aic", "bic")
        if get_capability(scope.fit, SupportsSumsOfSquares):
            criteria = ("r2", "adj_r2", "cp", *criteria)
        labels = [term.label for term in scope.terms]
        term_lists = [
            " + ".join(labels[term] for term in model) for model in self.models_by_size.values()
        ]
        sizes = np.array(list(self.models_by_size))
        columns: dict[str, Array] = {
            "size": sizes,
            "terms": np.array(term_lists, object),
            term_tests.get_deviance_name(scope.fit): statistics.deviance,
        }
        for name in criteria:
            columns[name] = self._criteria.compute_values(name, statistics)
        notes = []
        if not self.proven:
            notes.append(_TIME_LIMIT_NOTE)
        if scope.spec.constant_columns and not scope.intercept_columns:
            notes.append(_R2_BASELINE_NOTE)
        titles = {**CRITERION_TITLES, "size": None, "terms": "Terms", "r2": "R^2"}
        if not scope.fit.response.has_family:
            titles["deviance"] = term_tests.get_column_titles(scope.fit).get("deviance", "Deviance")
        return Table(
            {name: values[sizes > 0] for name, values in columns.items()},
            sizes[sizes > 0],
            "The best model for each number of columns",
            notes,
            titles=titles,
        )

    def fit_selected_model(self, options: BestSubsetsSearch) -> SupportsWald:
        """Fit the best model of `options.size` or, without a size, by `options.criterion`."""
        if options.size is not None:
            check_count("size", options.size, 0)
            if options.size not in self.models_by_size:
                raise FitError(
                    f"size={options.size}, but no model has that many columns. The sizes are "
                    f"{list(self.models_by_size)}."
                )
            return self._scope.fit_model(self.models_by_size[options.size])
        check_criterion(self._scope.fit, options.criterion, SUBSET_CRITERIA)
        if options.criterion == "cp":
            self._criteria.require_cp_variance()
        values = self._criteria.compute_values(options.criterion, self._statistics)
        best_index = np.argmax(values) if options.criterion == "adj_r2" else np.argmin(values)
        return self._scope.fit_model(list(self.models_by_size.values())[best_index])


def _search_subsets(
    scope: SearchScope, options: BestSubsetsSearch
) -> tuple[dict[int, TermIndices], bool]:
    """Return the best model of each size, and whether the search finished within its time limit."""
    max_size = min(options.max_size or scope.fit.rank, scope.max_rank - scope.base_rank)
    deadline = time.monotonic() + (options.time_limit or math.inf)
    with ProgressBar("best subsets", 1.0) as progress, serial_blas:

        def report_progress(fraction: float) -> bool:
            progress.add_progress(fraction)
            return time.monotonic() < deadline

        search = BranchAndBound(scope, max_size, report_progress)
        is_complete = search.run_search()
    models_by_size = search.get_models_by_size()
    if not models_by_size:
        raise OptionError(
            f"the terms in keep have more than {max_size} columns. Keep fewer terms, or increase "
            "max_size."
        )
    if not is_complete:
        emit_warning(_TIME_LIMIT_NOTE)
    return models_by_size, is_complete
