"""The JSON keys and types of the current format version.

Each attribute name here, or its `field(name=...)`, is a key in users' files. To add, remove or
reinterpret a key, append a migration in `migrations.py`, which increments the version. A new
estimator subclasses `Options` and `Fit` in its own package, which needs no new version; nor does
an optional key that only a new estimator writes.
"""

from typing import Any, Literal

from msgspec import Struct, field

# JSON has no literals for NaN and infinity.
type Number = int | float | Literal["nan", "inf", "-inf"]
type Vector = list[Number]
type Matrix = list[Vector]
# A fold count, "loo", a column name, OMITTED_FOLD_LABELS, or None for the default.
type FoldRule = int | str | None

OMITTED_FOLD_LABELS = "(omitted labels)"


class Record(Struct, forbid_unknown_fields=True):
    """Base class. An unknown key is an error, because ignoring it could change a result."""


class Variable(Record, array_like=True):
    """`expression` differs from `label` for an option that was passed as an array."""

    label: str
    expression: str


class RandomTerm(Record):
    """`effects` and `grouping` are terms, in the form that `Formula` describes."""

    has_intercept: bool = field(name="intercept")
    effects: list[list[bool | Variable]]
    grouping: list[bool | Variable]
    is_correlated: bool = field(name="correlated")


class Formula(Record, omit_defaults=True):
    """Each term is [is_nested, variable, ...]. An empty optional key is omitted.

    Terms are stored because parsing `text` again could reorder the variables of an interaction.
    """

    text: str
    response: Variable | None
    has_intercept: bool = field(name="intercept")
    terms: list[list[bool | Variable]]
    offsets: list[Variable]
    random_terms: list[RandomTerm] = []
    error_terms: list[list[bool | Variable]] = []
    absorbed_terms: list[list[bool | Variable]] = []
    endogenous_terms: list[list[bool | Variable]] = []
    instrument_terms: list[list[bool | Variable]] = []


class AxisLabels(Record):
    """The row and column labels of a contrast matrix in `env`."""

    column_names: tuple[str, ...]
    row_labels: tuple[str, ...]
    has_default_index: bool


class Environment(Record):
    """`omitted_names` must be passed to `load`. See `encode_constant` for the `constants`."""

    omitted_names: list[str] = field(name="functions")
    constants: dict[str, Any]
    labels: dict[str, AxisLabels]


class Options(Record, kw_only=True):
    """The options that every fitting function has. A subclass adds an estimator's own."""

    weights: Variable | None
    subset: Variable | None
    missing: str
    hierarchy: str
    env: Environment


class SandwichOptions(Options, kw_only=True):
    """The options of `lm`."""

    vcov: str | None
    cluster: list[Variable] | None
    lags: int | None


class GlmOptions(SandwichOptions, kw_only=True):
    """The options of `glm`."""

    family: str
    link: str | None
    theta: Number | None


class TunedOptions(Options, kw_only=True):
    """The options that all tuned estimators share."""

    folds: FoldRule
    seed: int
    standardize: bool


class PenalizedOptions(TunedOptions, kw_only=True):
    """The options of `ridge` and `lasso`."""

    penalty: int | float | str
    penalties: Number | list[Any] | None
    family: str


class ElasticNetOptions(PenalizedOptions, kw_only=True):
    """The options of `elastic_net`."""

    l1_ratio: Number


class PcrOptions(TunedOptions, kw_only=True):
    """The options of `pcr`."""

    components: int | str


class KnnOptions(TunedOptions, kw_only=True):
    """The options of `knn`."""

    k: int | str


class Call[OptionsType: Options](Record):
    """`formula` is `written_formula` expanded. Used rows are also complete in `extra_variables`."""

    function: str
    text: str
    written_formula: str = field(name="written")
    formula: Formula
    options: OptionsType
    extra_variables: list[Variable] = field(name="also")


class NumericEncoding(Record, tag="numeric"):
    """`suffixes` name a basis's columns. `resolution` is the relative precision of the data."""

    suffixes: tuple[str, ...]
    resolution: float


class CategoricalEncoding(Record, tag="categorical"):
    """`base` is a level's label or index. `matrix` has one row for each level."""

    levels: tuple[str, ...]
    contrast: str
    base: str | int | None
    matrix: tuple[tuple[float, ...], ...]
    column_names: tuple[str, ...]


class TransformState(Record, array_like=True):
    """The parameters that `expression` estimated from the data in its stage `stage_index`."""

    expression: str
    stage_index: int
    parameters: Vector


class TextFormat(Record, array_like=True):
    """How a file's text column was converted."""

    kind: Literal["number", "boolean", "iso_date", "date", "time", "text"]
    pattern: str


class SourceMetadata(Record):
    """What the fit recorded about its data files."""

    notes: tuple[str, ...]
    text_formats: dict[str, TextFormat]
    variable_labels: dict[str, str]
    value_labels: dict[str, str]
    # Hexadecimal digests of the data files' paths, which an output must not replace.
    input_keys: list[str]


class Design(Record):
    """`encodings` follow the formula's variables. `level_codes` is keyed by expression."""

    encodings: list[NumericEncoding | CategoricalEncoding] = field(name="shapes")
    transform_states: list[TransformState] = field(name="learned")
    source: SourceMetadata
    level_codes: dict[str, list[str]]


class VariableLevels(Record):
    """The sorted levels of one grouping variable. Dates and durations are day counts."""

    kind: str
    values: list[int | float | str]


class Grouping(Record):
    """`level_codes` has a row of indices for each variable of an interaction, and is else empty."""

    variable_levels: list[VariableLevels]
    level_codes: list[list[int]]
    term_designs: list[Design]


class RandomDesign(Record):
    """The groupings, and the terms of each, are in formula order."""

    groupings: list[Grouping]


class RowCounts(Record):
    """The numbers of rows that were read, used and dropped, and sums of their weights."""

    read_count: int = field(name="n_read")
    used_count: int = field(name="n_used")
    zero_weight_count: int = field(name="n_zero_weight")
    missing_counts: dict[str, int] = field(name="missing")
    total_weight: float
    sum_log_weights: float


class GlmResponse(Record):
    """`event` is the level that is coded as 1. `boundary_margin` is 0 for an interior maximum."""

    family: str
    link: str
    event: str | None
    theta: Number | None
    boundary_margin: float


class RobustCovariance(Record):
    """A sandwich in whitened coordinates. The matrices have shape (rank, rank).

    Without `meat_factor`, the reader computes it, `noise_floor` and `is_repaired` from `meat`.
    """

    scale: Number
    df: Number
    description: str
    meat: Matrix = field(name="middle")
    meat_factor: Matrix | None = None
    noise_floor: Number = 0.0
    is_repaired: bool = False


class Fit(Record):
    """The part of a result that all estimators share."""

    design: Design
    row_counts: RowCounts = field(name="rows")
    column_kinds: dict[str, str] = field(name="kinds")


class WaldFit(Fit):
    """Row i of `r_factor` starts at column i. `shift` was subtracted from the columns of [X y]."""

    r_factor: Matrix = field(name="triangle")
    shift: Vector


class SandwichFit(WaldFit):
    """The result of `lm`."""

    robust_covariance: RobustCovariance | None = field(name="robust")


class GlmFit(SandwichFit):
    """The result of `glm`."""

    response: GlmResponse = field(name="outcome")
    deviance: Number
    null_deviance: Number
    log_likelihood: Number = field(name="loglik")
    iteration_count: int = field(name="iterations")
    separated_terms: tuple[str, ...] = field(name="separated")
    separation_direction: Vector | None = field(name="direction")


class ValidationCurve(Record):
    """The cross-validated error at each value of a tuning parameter."""

    parameter_values: Vector = field(name="values")
    errors: Vector = field(name="error")
    standard_errors: Vector = field(name="se")
    fold_count: int = field(name="n_folds")
    rule: Literal["min", "1se"]


class TunedFit(Fit):
    """`parameter_value` is the penalty, the component count or k."""

    parameter_value: int | float = field(name="value")
    deviance: Number
    validation_curve: ValidationCurve | None = field(name="tuning")


class RegularizedFit(TunedFit):
    """The linear predictor is (X - shift) @ coefficients + constant."""

    shift: Vector
    coefficients: Vector
    constant: Number


class PenaltyPath(Record):
    """`shifted_coefficients` has one row for each penalty; `scales` standardizes its columns."""

    penalties: Vector
    shifted_coefficients: Matrix = field(name="working")
    scales: Vector


class PenalizedFit(RegularizedFit):
    """The result of `ridge`, `lasso` or `elastic_net`."""

    response: GlmResponse | None = field(name="outcome")
    path: PenaltyPath | None


class PcrFit(RegularizedFit):
    """The result of `pcr`."""

    explained_variance_ratios: Vector = field(name="explained")


class TrainingRows(Record):
    """The design rows, responses and weights that `knn` searches."""

    points: Matrix
    targets: Vector
    weights: Vector


class KnnFit(TunedFit):
    """The result of `knn`."""

    training_rows: TrainingRows = field(name="data_rows")


class Folds(Record, array_like=True):
    """The folds of a search."""

    rule: FoldRule
    seed: int


class StepwiseSearch(Record, tag="stepwise"):
    """The options of `step`."""

    direction: Literal["backward", "forward", "both"]
    criterion: Literal["aic", "bic", "cp", "adj_r2", "cv", "p"]
    scope: str | None
    keep: str | None
    enter: float
    stay: float
    protect_powers: bool
    folds: Folds


class BestSubsetsSearch(Record, tag="best_subsets"):
    """`criterion` is unused if `size` is set."""

    max_size: int | None
    keep: str | None
    protect_powers: bool
    time_limit: Number | None
    criterion: Literal["aic", "bic", "cp", "adj_r2"] | None
    size: int | None


class TableColumn(Record, array_like=True):
    """`dtype_kind` is numpy's code. If it is "f", `values` is a Vector."""

    dtype_kind: str
    values: list[bool | int | float | str | None]


class Table(Record):
    """The path table of a search."""

    columns: dict[str, TableColumn]
    index: list[int | str]
    heading: str
    notes: tuple[str, ...]
    titles: dict[str, str | None]


class Selection(Record):
    """The searches that selected a model, in order."""

    start_formula: Formula = field(name="start")
    searches: list[StepwiseSearch | BestSubsetsSearch]
    path: Table


class Model[OptionsType: Options, FitType: Fit](Record):
    """The contents of a file."""

    call: Call[OptionsType]
    fit: FitType
    selection: Selection | None
    residual_quartiles: Vector | None
