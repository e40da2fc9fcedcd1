"""The steps from a formula and data to a result, which every estimator shares."""

from collections.abc import Sequence
from typing import Any

from formreg.api.argument_types import HierarchyPolicy
from formreg.api.estimator_rows import bind_row_options, list_row_values
from formreg.api.specification import FitRequest, ModelSpecification, list_column_names
from formreg.data.chunk import Chunk, DataSource, copy_value
from formreg.data.sources import open_source
from formreg.design.expressions.shifts import warn_ungrouped_shifts
from formreg.design.row_options import attach_row_options
from formreg.design.sample import expand_dot
from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError
from formreg.estimators.base import FitResult
from formreg.formula.formula import Formula, convert_to_formula
from formreg.formula.hierarchy import apply_hierarchy
from formreg.formula.parts import check_formula_parts
from formreg.formula.terms import Variable, list_term_variables


def run_pipeline[Result: FitResult](
    request: FitRequest[Result],
) -> tuple[ModelSpecification[Result], Result]:
    """Parse the formula, open the data, select the rows, learn the design, and fit."""
    formula = parse_model_formula(request)
    specification = open_data(request, formula)
    assert specification.source is not None
    store = specification.source.get_schema_chunk().store

    def fit_once() -> Result:
        sample = specification.build_sample()
        spec = DesignSpec.learn_from_sample(
            specification.formula,
            sample,
            needs_r_factor=specification.estimator.always_factorizes_design,
        )
        if sample.is_in_memory:
            store.check_last_row()
        return specification.estimator.fit(spec, sample)

    # A streamed file is first read as plain numbers, which saves a pass. If it is not, the
    # context suppresses the exception, and the second attempt infers each column's format.
    result = None
    with store.expect_plain_numbers():
        result = fit_once()
    result = result or fit_once()
    if not isinstance(specification.source, Chunk):
        # A stream's column sums, which reveal a totals row, are known only after a pass.
        store.check_last_row()
    _check_shift_groups(specification)
    return specification, result


def _check_shift_groups(specification: ModelSpecification[Any]) -> None:
    """Warn of a shift that ignores the groups of the model's effects, clusters or errors."""
    formula = specification.formula
    groupings = [
        *specification.clusters,
        *list_row_values(specification.estimator, "groups"),
        *formula.grouping_variables,
    ]
    if groupings:
        predictors = list_term_variables([*formula.rhs.terms, *formula.instrument_terms])
        variables = filter(None, (formula.response, *predictors, *formula.rhs.offsets))
        warn_ungrouped_shifts(variables, groupings[0], specification.env)


def parse_model_formula[Result: FitResult](request: FitRequest[Result]) -> Formula:
    """Return the request's formula, or raise FormulaError if the estimator cannot fit it."""
    formula = convert_to_formula(request.formula)
    if formula.response is None:
        raise FormulaError(
            f"{request.estimator.name} needs a response before the ~, as in y {formula}."
        )
    estimator = request.estimator
    mixed_function = "glmer" if estimator.name == "glm" else "lmer"
    check_formula_parts(formula, estimator.name, estimator.accepted_formula_parts, mixed_function)
    return formula


def open_data[Result: FitResult](
    request: FitRequest[Result], formula: Formula
) -> ModelSpecification[Result]:
    """Open the columns that the fit reads, bind the per-row options, and expand `formula`.

    The result shares no mutable state with the caller.
    """
    estimator = request.estimator
    folds = estimator.options.get("folds")
    column_names = list_column_names(
        [formula], [request.weights, request.subset, *list_row_values(estimator), folds]
    )
    opened = open_source(request.data, column_names)
    source, env, variables = attach_row_options(
        opened, request.env, weights=request.weights, subset=request.subset
    )
    estimator, source = bind_row_options(estimator, source)
    if folds is not None:
        estimator = estimator.replace_options({"folds": copy_value(folds)})
    return ModelSpecification(
        estimator=estimator,
        written_formula=request.written_formula or formula,
        formula=expand_formula(
            formula, source, request.hierarchy, list_row_values(estimator, "groups")
        ),
        source=source,
        weights=variables.get("weights"),
        subset=variables.get("subset"),
        missing=request.missing,
        hierarchy=request.hierarchy,
        env=env,
        extra_variables=request.extra_variables,
        retained_rows=request.retained_rows,
    )


def expand_formula(
    formula: Formula,
    source: DataSource,
    hierarchy: HierarchyPolicy,
    groupings: Sequence[Variable] = (),
) -> Formula:
    """Return `formula` with `hierarchy` applied, and its dot expanded without `groupings`."""
    expanded = expand_dot(formula, source, groupings)
    return apply_hierarchy(expanded, hierarchy, source.get_schema_chunk())
