"""The options of `group_lasso`, its fit, and its saved form."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from formreg.design.sample import Sample
from formreg.design.spec import DesignSpec
from formreg.estimators.base import BaseFields
from formreg.estimators.group_lasso import records
from formreg.estimators.group_lasso.result import GroupLassoResult
from formreg.estimators.group_lasso.solver import GroupLassoSolver, TermPath
from formreg.estimators.regularized.estimators import PenaltyPathEstimator, deserialize_predictor
from formreg.estimators.regularized.penalty import PenaltyOptions
from formreg.estimators.tuning.estimator import deserialize_validation_curve
from formreg.parallel import serial_blas
lazy from formreg.estimators.group_lasso.margins import require_margin_indices
lazy from formreg.serialization.values import decode_array


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupLassoEstimator(PenaltyPathEstimator[GroupLassoResult]):
    """Least squares with a penalty on the norm of each orthonormalized term."""

    name = "group_lasso"
    options_record = records.GroupLassoOptions
    result_record = records.GroupLassoFit

    @property
    def penalty_options(self) -> PenaltyOptions:
        """The validated options of the penalty, whose grid is that of a lasso."""
        return PenaltyOptions(self.penalty, self.penalties, 1.0, True, self.fold_options)

    def fit(self, spec: DesignSpec, sample: Sample) -> GroupLassoResult:
        """Fit `spec` to `sample`, at the given or the cross-validated penalty."""
        options, curve = self.penalty_options, None
        margin_indices = require_margin_indices(spec, sample.source.get_schema_chunk())
        with serial_blas:
            folds = options.folds if options.is_tuned else None
            solver = GroupLassoSolver(spec, sample, margin_indices, folds)
            row_count = sample.metadata.row_counts.used_count
            penalties = options.list_penalties(solver.full_design.problem, row_count)
            path = solver.solve_full_path(penalties)
            if isinstance(options.rule, str):
                solve_path = partial(solver.solve_training_path, penalties=penalties)
                curve, _ = solver.least_squares.cross_validate_path(
                    penalties, solve_path, options.rule, path.shifted_coefficients
                )
            index = curve.selected_index if curve else -1
            predictor, rss = solver.least_squares.build_predictor(path.shifted_coefficients[index])
            nonzero_terms = np.flatnonzero(path.term_norms[index]).tolist()
            null_space, null_tolerances = solver.basis.compute_null_space(nonzero_terms)
        return GroupLassoResult(
            **GroupLassoResult.get_base_fields(spec, sample),
            parameter_value=float(penalties[index]),
            validation_curve=curve,
            predictor=predictor,
            training_deviance=rss,
            options=options,
            margin_indices=margin_indices,
            term_norms=path.term_norms[index],
            null_space=null_space,
            null_tolerances=null_tolerances,
            stored_path=path if curve else None,
        )

    def deserialize_result(
        self, record: records.GroupLassoFit, base_fields: BaseFields
    ) -> GroupLassoResult:
        """Return the result that was saved as `record`."""
        spec, path = base_fields["spec"], None
        if record.path is not None:
            path = TermPath(
                penalties=decode_array(record.path.penalties),
                shifted_coefficients=decode_array(record.path.shifted_coefficients),
                term_norms=decode_array(record.path.term_norms),
            )
        return GroupLassoResult(
            **base_fields,
            parameter_value=record.parameter_value,
            validation_curve=deserialize_validation_curve(record),
            predictor=deserialize_predictor(record, spec),
            training_deviance=float(record.deviance),
            options=self.penalty_options,
            margin_indices=record.margin_indices,
            term_norms=decode_array(record.term_norms),
            null_space=decode_array(record.null_space).reshape(-1, spec.column_count),
            null_tolerances=decode_array(record.null_tolerances),
            stored_path=path,
        )
