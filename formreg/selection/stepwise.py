"""Stepwise selection of terms, for every criterion and every kind of fit."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from formreg.design.sample import Sample
from formreg.errors import (
    FitError,
    OptionError,
    check_choice,
    check_fraction,
    emit_warning,
    format_count,
)
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.tuning.folds import FoldOptions
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.numerics.ties import merge_near_ties
from formreg.parallel import limit_blas_threads
from formreg.postestimation.hypothesis import term_tests
from formreg.progress import ProgressBar
from formreg.selection.criteria import (
    CRITERION_TITLES,
    Criterion,
    CriterionEvaluator,
    check_criterion,
    require_fitted_submodels,
)
from formreg.selection.held_out import HeldOutLoss
from formreg.selection.identification import list_identifying_terms
from formreg.selection.moves import NO_MOVE, CandidateMoves
from formreg.selection.scope import SearchScope, TermIndices, TermsArgument, parse_terms
from formreg.tables.table import Table

type Direction = Literal["backward", "forward", "both"]

# Relative tolerance for ties between test statistics or p-values. It is wider than that for sums
# of squares, because a statistic is a difference of those.
_TEST_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class StepwiseSearch:
    """The validated arguments of `step`, from which the search can be repeated on other rows."""

    direction: Direction
    criterion: Criterion
    scope: TermsArgument
    keep: TermsArgument
    enter: float
    stay: float
    protect_powers: bool
    folds: FoldOptions

    def __post_init__(self) -> None:
        check_choice("direction", self.direction, ("backward", "forward", "both"))
        check_choice("criterion", self.criterion, CRITERION_TITLES)
        check_fraction("enter", self.enter)
        check_fraction("stay", self.stay)
        if self.criterion == "p" and self.direction == "both" and self.enter > self.stay:
            raise OptionError(
                f"enter={self.enter} must not exceed stay={self.stay}, or the search could cycle "
                "by adding and dropping one term."
            )

    @property
    def description(self) -> str:
        """A phrase that names the search, such as "backward search by AIC"."""
        method = "stepwise" if self.direction == "both" else self.direction
        return f"{method} search by {CRITERION_TITLES[self.criterion]}"

    def list_candidate_terms(self, fit: SupportsWald) -> tuple[Term, ...]:
        """Return the terms of `scope`, where a dot means those of `fit`."""
        return parse_terms(fit, self.scope, "scope")

    def repeat_search(self, fit: SupportsWald, full_sample: Sample) -> SupportsWald:
        """Return the model selected from `fit`, which uses a subset of `full_sample`'s rows."""
        folds = self.folds.expand_labels_to_table(full_sample)
        return replace(self, folds=folds).run_search(fit)[0]

    def run_search(self, fit: SupportsWald, trace: bool = False) -> tuple[SupportsWald, Table]:
        """Search from `fit`, and return the selected fit and the table of the moves made.

        With `trace`, print the candidate moves at each step.
        """
        check_criterion(fit, self.criterion)
        scope = SearchScope(fit, self.scope, self.keep, self.protect_powers)
        scope.keep_terms(list_identifying_terms(fit.spec.formula))
        runner = _StepwiseRunner(self, scope, trace)
        starts_empty = self.direction == "forward" and self.scope is None
        start_terms = [] if starts_empty else scope.initial_model
        model = runner.select_model(list(dict.fromkeys([*start_terms, *scope.required_terms])))
        return scope.fit_model(model), runner.build_path_table()


class _StepwiseRunner:
    """The state of one run of a stepwise search."""

    def __init__(self, options: StepwiseSearch, scope: SearchScope, trace: bool) -> None:
        self._options = options
        self._scope = scope
        self._trace = trace
        self._criteria = CriterionEvaluator(scope)
        self._visited_models: set[frozenset[int]] = set()
        self._notes = [*scope.describe_excluded_rows(), *term_tests.get_refit_notes(scope.fit)]
        if labels := [term.label for term in list_identifying_terms(scope.spec.formula)]:
            self._notes.append(f"Kept in every model, for identification: {', '.join(labels)}.")
        self._path_labels: list[str] = []
        self._path_rows: list[dict[str, np.number]] = []
        if options.criterion == "cp":
            self._criteria.require_cp_variance()
        if options.criterion == "cv":
            self._held_out_loss = HeldOutLoss(scope, options.folds)
            if unscored_count := self._held_out_loss.unscored_count:
                self._warn_once(
                    f"{format_count(unscored_count, 'row')} left out of every cross-validated "
                    "error, because the training folds lack a level or are rank deficient."
                )

    def select_model(self, model: TermIndices) -> TermIndices:
        """Apply the best move to `model` until none improves it, and return the result."""
        scope, direction = self._scope, self._options.direction
        with ProgressBar("steps") as progress, limit_blas_threads(scope.spec.column_count):
            while True:
                self._visited_models.add(frozenset(model))
                drops = [] if direction == "forward" else scope.list_droppable_terms(model)
                adds = [] if direction == "backward" else scope.list_addable_terms(model)
                moves = CandidateMoves(scope, model, drops, adds)
                require_fitted_submodels(scope.fit, moves.statistics)
                values = self._compute_criterion(moves)
                if not self._path_rows:
                    self._record_move("<start>", moves, values, NO_MOVE)
                if self._trace:
                    print(self._build_trace_table(moves, values), end="\n\n")
                move = self._choose_move(moves, values)
                if move == NO_MOVE:
                    break
                self._record_move(moves.format_move(move), moves, values, move)
                model = moves.apply_move(move)
                progress.add_progress()
        if not moves.has_valid_rank[NO_MOVE]:
            raise FitError(
                f"step(direction={direction!r}) requires df_resid > 0, but the model has "
                f"nobs={scope.row_counts.used_count} and rank={moves.statistics.rank[NO_MOVE]}. "
                "Use direction='forward', from a smaller model."
            )
        return model

    def _compute_criterion(self, moves: CandidateMoves) -> Array:
        """Compute the criterion for each of `moves`, with shape (move_count,)."""
        criterion = self._options.criterion
        if criterion == "p":
            p_values = moves.tests["p_value"]
            needs_test = (moves.df > 0) & moves.has_valid_rank & moves.has_valid_rank[NO_MOVE]
            for move in np.flatnonzero(needs_test & np.isnan(p_values)).tolist():
                self._warn_once(f"'{moves.format_move(move)}' has no test, so it was skipped.")
            return p_values
        if criterion == "cv":
            models = map(moves.apply_move, range(moves.move_count))
            column_sets = map(self._scope.list_columns, models)
            losses = np.array(list(map(self._held_out_loss.compute_mean_loss, column_sets)))
            if np.isnan(losses).any():
                raise FitError(
                    "criterion='cv' is undefined: a model predicts a mean outside the family's "
                    "range for a held-out row. Use another criterion, or link='log'."
                )
            return losses
        return self._criteria.compute_values(criterion, moves.statistics)

    def _warn_once(self, note: str) -> None:
        """Emit `note` as a warning and add it to the path table, unless it is already there."""
        if note not in self._notes:
            self._notes.append(note)
            emit_warning(note)

    def _choose_move(self, moves: CandidateMoves, values: Array) -> int:
        """Return the best of `moves` that leads to an unvisited model, or `NO_MOVE`."""
        is_saturated = not moves.has_valid_rank[NO_MOVE]
        aliased_drops = (moves.df[: len(moves.drops) + 1] == 0).nonzero()[0]
        if aliased_drops.size and not is_saturated:
            # As in R, first drop a term that does not change the rank, starting from the last.
            return int(aliased_drops[-1])
        is_eligible = (moves.df > 0) & moves.has_valid_rank
        if self._options.criterion == "p":
            ranked_moves = self._rank_by_p_value(moves, values, is_eligible)
        else:
            keys = self._compute_sort_keys(moves, values)
            current_key = np.inf if is_saturated else keys[NO_MOVE]
            # A tie favours the smaller model.
            is_better = np.where(moves.is_addition, keys < current_key, keys <= current_key)
            better_moves = (is_eligible & is_better).nonzero()[0].tolist()
            ranked_moves = sorted(better_moves, key=keys.tolist().__getitem__)
        for move in ranked_moves:
            if frozenset(moves.apply_move(move)) not in self._visited_models:
                return move
        return NO_MOVE

    def _compute_sort_keys(self, moves: CandidateMoves, values: Array) -> Array:
        """Convert the criterion `values` to keys where lower is better and near ties are equal."""
        criterion = self._options.criterion
        if criterion == "adj_r2":
            # The residual variance gives the same ranking, without cancellation where R² is near 1.
            df_resid = np.where(moves.df_resid, moves.df_resid, np.nan)
            return merge_near_ties(moves.statistics.deviance / df_resid)
        scale_offset = 0 if criterion in ("cv", "p") else self._scope.row_counts.used_count
        return merge_near_ties(values, scale_offset=scale_offset)

    def _rank_by_p_value(
        self, moves: CandidateMoves, p_values: Array, is_eligible: Array
    ) -> list[int]:
        """List the drops above `stay`, least significant first, then the adds below `enter`."""
        # The test statistic breaks ties, as between p-values that have underflowed to zero.
        keys = (-moves.tests["statistic"], p_values)
        order = np.lexsort([merge_near_ties(key, _TEST_TIE_TOLERANCE) for key in keys])
        should_drop = is_eligible & ~moves.is_addition & (p_values > self._options.stay)
        should_add = is_eligible & moves.is_addition & (p_values < self._options.enter)
        return [*order[should_drop[order]][::-1].tolist(), *order[should_add[order]].tolist()]

    def _record_move(self, label: str, moves: CandidateMoves, values: Array, move: int) -> None:
        """Append the statistics after `move` to the path, as the row `label`."""
        columns = {
            "df": moves.df,
            "df_resid": moves.df_resid,
            term_tests.get_deviance_name(self._scope.fit): moves.statistics.deviance,
            "aic": moves.aic,
            self._criterion_column_name: values,
        }
        columns = term_tests.select_available_columns(self._scope.fit, columns)
        self._path_labels.append(label)
        self._path_rows.append({name: column[move] for name, column in columns.items()})

    @property
    def _column_titles(self) -> dict[str, str | None]:
        """The display titles of the trace and path columns."""
        titles, criterion = term_tests.get_column_titles(self._scope.fit), self._options.criterion
        return titles if criterion == "p" else titles | {criterion: CRITERION_TITLES[criterion]}

    @property
    def _criterion_column_name(self) -> str:
        """The name of the table column that holds the criterion."""
        return "p_value" if self._options.criterion == "p" else self._options.criterion

    def _build_trace_table(self, moves: CandidateMoves, values: Array) -> Table:
        """Build the table of one step's candidate `moves`, sorted by the criterion."""
        order = np.argsort(self._compute_sort_keys(moves, values), kind="stable")
        columns = {
            "df": moves.df,
            "sum_sq": moves.objective_decrease,
            term_tests.get_deviance_name(self._scope.fit): moves.statistics.deviance,
            self._criterion_column_name: values,
        }
        columns = term_tests.select_available_columns(self._scope.fit, columns)
        stage = "Step" if len(self._path_rows) > 1 else "Start"
        return Table(
            {name: column[order] for name, column in columns.items()},
            [moves.format_move(move) for move in order],
            f"{stage}: {self._scope.build_formula(moves.model)}",
            titles=self._column_titles,
            show_stars=False,
        )

    def build_path_table(self) -> Table:
        """Build the table of the initial model and each move that was made."""
        return Table(
            {name: [row[name] for row in self._path_rows] for name in self._path_rows[0]},
            self._path_labels,
            f"Path of the {self._options.description}",
            self._notes,
            titles=self._column_titles,
            show_stars=False,
        )
