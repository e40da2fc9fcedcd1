"""The first stages of a two-stage fit, as specifications and results of `lm`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from formreg.api.specification import ModelSpecification
from formreg.data.chunk import Chunk, DataSource
from formreg.design.matrix import DesignMatrix
from formreg.design.row_options import resolve_row_option
from formreg.estimators.absorbed.linear import AbsorbedLinearEstimator, AbsorbedLinearResult
from formreg.estimators.instrumental.result import TwoStageResult
from formreg.estimators.linear.estimator import LeastSquaresEstimator
from formreg.estimators.linear.result import LeastSquaresResult
from formreg.formula.formula import Formula
from formreg.formula.terms import Variable


def iterate_first_stages(
    specification: ModelSpecification[Any], result: TwoStageResult
) -> Iterator[tuple[str, ModelSpecification[Any], LeastSquaresResult]]:
    """Yield the name of each instrumented column, and its regression on the rows of `result`."""
    system, instrument_spec = result.system, result.system.design.instrument_spec
    estimator_class = AbsorbedLinearEstimator if result.absorbed else LeastSquaresEstimator
    result_class = AbsorbedLinearResult if result.absorbed else LeastSquaresResult
    formula = specification.formula
    second_stage_variables = filter(
        None, [formula.response, *formula.variables, *formula.rhs.offsets]
    )
    extra_variables = tuple(
        dict.fromkeys([*second_stage_variables, *specification.extra_variables])
    )
    columns = system.instrumented_columns.tolist()
    for column, regression in zip(columns, result.auxiliary_regressions[:-1], strict=True):
        response, source = _define_response(result, column, specification.source)
        stage_formula = Formula.from_parts(response, instrument_spec.formula.rhs)
        stage_specification = replace(
            specification,
            estimator=estimator_class(**specification.estimator.options),
            written_formula=stage_formula,
            formula=stage_formula,
            source=source,
            hierarchy="as_written",
            extra_variables=extra_variables,
            saved_text="",
        )
        absorbed = system.select_effects(
            np.arange(instrument_spec.column_count), system.design.regressor_columns[column]
        )
        stage_result = result_class(
            replace(instrument_spec, formula=stage_formula, env=result.spec.env),
            result.row_counts,
            result.column_kinds,
            None if source is None else stage_specification.build_sample(),
            regression.solution,
            covariance_options=regression.covariance_options,
            robust_covariance=regression.robust_covariance,
            absorbed=absorbed
            and result.absorbed
            and replace(absorbed, tables=result.absorbed.tables),
        )
        yield result.spec.column_names[column], stage_specification, stage_result


def _define_response(
    result: TwoStageResult, column: int, source: DataSource | None
) -> tuple[Variable, DataSource | None]:
    """Return a variable that equals the design `column` of `result`, and the source that has it.

    No expression gives one column of a factor or a basis, so such a column is attached to a table
    in memory. For a stream, the source is then None.
    """
    spec = result.spec
    term_index = spec.term_index_by_column[column]
    variables = spec.terms[term_index].variables
    is_single_column = np.count_nonzero(spec.term_index_by_column == term_index) == 1
    if is_single_column and not any(variable.key in spec.factors for variable in variables):
        if len(variables) == 1:
            return variables[0], source
        return Variable.parse_text(f"I({' * '.join(item.label for item in variables)})"), source
    name = spec.column_names[column]
    if not isinstance(source, Chunk):
        return Variable.from_column_name(name), None
    frame = result.get_frame("first_stages")
    values = np.full(source.table_row_count, np.nan)
    values[frame.table_indices] = DesignMatrix(spec, frame).concatenate_blocks(
        lambda block: block.get_dense_columns()[column].copy()
    )
    source, variable = resolve_row_option(source, name, values)
    return variable, source
