"""The result of a group-lasso fit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from formreg.design.frame import ModelFrame
from formreg.design.predictor import BoundPredictor
from formreg.estimators.group_lasso import records
from formreg.estimators.group_lasso.solver import GroupLassoSolver, TermPath
from formreg.estimators.regularized.result import PathCurves, PenalizedResult
from formreg.formula.terms import Term
from formreg.numerics.arrays import Array
from formreg.numerics.linalg.block import DesignBlock
from formreg.parallel import serial_blas
from formreg.tables.table import Table
lazy from formreg.serialization.values import encode_value


@dataclass(frozen=True, eq=False)
class GroupLassoResult(PenalizedResult):
    """A group-lasso fit at the penalty `parameter_value`.

    Attributes
    ----------
    margin_indices
        The indices of each term's margins.
    term_norms
        The norm of each term's orthonormal coefficients, shape (term_count,).
    null_space, null_tolerances
        As `TermBasis.compute_null_space` returns them, for the terms of nonzero norm.
    stored_path
        None if the penalty was specified.
    """

    estimator_name = "group_lasso"

    margin_indices: list[list[int]]
    term_norms: Array
    null_space: Array
    null_tolerances: Array
    stored_path: TermPath | None

    @cached_property
    def path(self) -> TermPath:
        """The coefficient path, which is computed on first use if the fit did not store it."""
        if self.stored_path:
            return self.stored_path
        sample = self.require_sample("the path of a fit at one penalty")
        with serial_blas:
            solver = GroupLassoSolver(self.spec, sample, self.margin_indices, None)
            penalties = self.options.build_grid(solver.full_design.problem, self.nobs)
            return solver.solve_full_path(penalties)

    def _get_selection_mask(self, term_norms: Array) -> Array:
        """Return a mask of the nonzero `term_norms`, shape (..., term_count), and their margins."""
        is_nonzero = term_norms > 0
        is_selected = is_nonzero.copy()
        for index, margins in enumerate(self.margin_indices):
            if margins:
                is_selected[..., margins] |= is_nonzero[..., [index]]
        return is_selected

    @property
    def selected_terms(self) -> list[Term]:
        """The terms of nonzero norm and their margins, in formula order."""
        indices = np.flatnonzero(self._get_selection_mask(self.term_norms))
        return [self.spec.terms[index] for index in indices]

    def list_selected_terms(self) -> list[Term]:
        """Return `selected_terms`."""
        return self.selected_terms

    def _mask_inestimable(self, values: Array, null_components: Array) -> Array:
        """Return `values` with NaN where `null_components`, shape (q, rows), are not negligible."""
        is_inestimable = (np.abs(null_components) > self.null_tolerances[:, None]).any(axis=0)
        return np.where(is_inestimable, np.nan, values)

    def predict_link(self, frame: ModelFrame) -> Array:
        """Return the linear predictor of the used rows; NaN in an empty cell of a selected term."""
        if not len(self.null_space):
            return super().predict_link(frame)
        predictor = BoundPredictor(self.predictor, frame)
        null_space = predictor.matrix.layout.expand_coefficients(self.null_space.T)

        def evaluate_block(block: DesignBlock) -> Array:
            null_components = block.multiply_coefficients(null_space)
            return self._mask_inestimable(predictor.evaluate_block(block), null_components)

        return np.concatenate(predictor.matrix.map_blocks(evaluate_block, len(self.null_space)))

    def predict_from_design(self, design: Array) -> Array:
        """Return the linear predictor, without offsets, for `design`; NaN where not estimable."""
        null_components = self.null_space @ (design - self.predictor.shift).T
        return self._mask_inestimable(super().predict_from_design(design), null_components)

    def compute_link_values(self) -> Array:
        """Return the linear predictor of the training rows, which are all estimable."""
        return super().predict_link(self.get_frame())

    def compute_path_curves(self) -> PathCurves:
        """Return the path of each term's norm."""
        labels = [term.label for term in self.spec.terms]
        return PathCurves(labels, self.path.term_norms, "Effect SD")

    def _compute_extra_curve_columns(self) -> dict[str, Array]:
        """Compute the numbers of nonzero coefficients and of selected terms at each penalty."""
        term_counts = self._get_selection_mask(self.path.term_norms).sum(axis=1)
        return super()._compute_extra_curve_columns() | {"terms": term_counts}

    def build_summary_tables(self) -> list[Table]:
        """Return the selected terms, with the standard deviation of each one's own effect."""
        is_selected = self._get_selection_mask(self.term_norms)
        if not is_selected.any():
            return []
        norms = self.term_norms[is_selected]
        notes = [] if norms.all() else ["A term with 0 is selected only as a margin of another."]
        labels = [term.label for term in self.selected_terms]
        return [Table({"sd": norms}, labels, "Selected terms", notes, titles={"sd": "Effect SD"})]

    def iter_summary_notes(self) -> Iterator[str]:
        """Yield the count of selected terms, and notes on aliasing and on the grid."""
        yield f"Terms: {len(self.selected_terms):,} of {len(self.spec.terms):,} are selected."
        if len(self.null_space):
            yield (
                "A selected term has aliased columns, as empty cells give. Their coefficients are "
                "0, and a prediction that depends on them is NaN."
            )
        yield from super().iter_summary_notes()

    def serialize(self) -> dict[str, object]:
        """Return the fields of `records.GroupLassoFit`."""
        path = self.stored_path
        path_record = path and records.TermPath(
            penalties=encode_value(path.penalties),
            shifted_coefficients=encode_value(path.shifted_coefficients),
            term_norms=encode_value(path.term_norms),
        )
        return super().serialize() | {
            "margin_indices": self.margin_indices,
            "term_norms": encode_value(self.term_norms),
            "null_space": encode_value(self.null_space),
            "null_tolerances": encode_value(self.null_tolerances),
            "path": path_record,
        }
