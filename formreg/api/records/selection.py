"""The saved form of the searches that selected a model."""

from formreg.api.records.formulas import deserialize_formula, serialize_formula
from formreg.api.records.specification import deserialize_fold_rule, serialize_fold_rule
from formreg.estimators.tuning.folds import FoldOptions
from formreg.selection.best_subsets import BestSubsetsSearch
from formreg.selection.scope import format_terms_argument
from formreg.selection.search import ModelSearch, SelectionRecord
from formreg.selection.stepwise import StepwiseSearch
from formreg.serialization import schema
from formreg.serialization.values import decode_array, encode_value
from formreg.tables.table import Table


def _serialize_search(search: ModelSearch) -> schema.StepwiseSearch | schema.BestSubsetsSearch:
    """Return the record of the options of `search`."""
    if isinstance(search, StepwiseSearch):
        return schema.StepwiseSearch(
            direction=search.direction,
            criterion=search.criterion,
            scope=format_terms_argument(search.scope, "scope"),
            keep=format_terms_argument(search.keep, "keep"),
            enter=search.enter,
            stay=search.stay,
            protect_powers=search.protect_powers,
            folds=schema.Folds(rule=serialize_fold_rule(search.folds.rule), seed=search.folds.seed),
        )
    assert isinstance(search, BestSubsetsSearch)
    return schema.BestSubsetsSearch(
        max_size=search.max_size,
        keep=format_terms_argument(search.keep, "keep"),
        protect_powers=search.protect_powers,
        time_limit=None if search.time_limit is None else encode_value(float(search.time_limit)),
        criterion=search.criterion,
        size=search.size,
    )


def _deserialize_search(record: schema.StepwiseSearch | schema.BestSubsetsSearch) -> ModelSearch:
    """Return the search options in `record`."""
    if isinstance(record, schema.StepwiseSearch):
        return StepwiseSearch(
            direction=record.direction,
            criterion=record.criterion,
            scope=record.scope,
            keep=record.keep,
            enter=record.enter,
            stay=record.stay,
            protect_powers=record.protect_powers,
            folds=FoldOptions(
                rule=deserialize_fold_rule(record.folds.rule), seed=record.folds.seed
            ),
        )
    return BestSubsetsSearch(
        max_size=record.max_size,
        keep=record.keep,
        protect_powers=record.protect_powers,
        time_limit=None if record.time_limit is None else float(record.time_limit),
        criterion=record.criterion or "bic",
        size=record.size,
    )


def _serialize_table(table: Table) -> schema.Table:
    """Return the record of a search's path table."""
    columns = {name: table[name] for name in table.columns}
    return schema.Table(
        columns={
            name: schema.TableColumn(
                dtype_kind=column.dtype.kind, values=encode_value(column.tolist())
            )
            for name, column in columns.items()
        },
        index=table.index.tolist(),
        heading=table.heading,
        notes=table.notes,
        titles=table.titles,
    )


def _deserialize_table(record: schema.Table) -> Table:
    """Return the path table in `record`."""
    columns = {
        name: decode_array(column.values) if column.dtype_kind == "f" else column.values
        for name, column in record.columns.items()
    }
    return Table(
        columns, record.index, record.heading, record.notes, titles=record.titles, show_stars=False
    )


def serialize_selection(selection: SelectionRecord) -> schema.Selection:
    """Return the record of the searches that selected a model."""
    return schema.Selection(
        start_formula=serialize_formula(selection.start_formula),
        searches=list(map(_serialize_search, selection.searches)),
        path=_serialize_table(selection.path),
    )


def deserialize_selection(record: schema.Selection) -> SelectionRecord:
    """Return the selection history in `record`."""
    return SelectionRecord(
        start_formula=deserialize_formula(record.start_formula),
        searches=tuple(map(_deserialize_search, record.searches)),
        path=_deserialize_table(record.path),
    )
