"""The terms available to a search, with one design and one set of rows for all its submodels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from formreg.design.encoding.coded_terms import list_term_subspaces
from formreg.design.sample import expand_dot
from formreg.design.spec import DesignSpec
from formreg.errors import FormulaError, OptionError, check_flag, format_suggestion
from formreg.estimators.covariance.sandwich import apply_robust_covariance
from formreg.estimators.covariance_matrix import CovarianceOptions
from formreg.estimators.linear.submodels import LinearSubmodelEvaluator
from formreg.estimators.protocols import SupportsWald
from formreg.estimators.submodels import SubmodelStatistics
from formreg.formula.formula import Formula, convert_partial_formula
from formreg.formula.hierarchy import find_margin_indices
from formreg.formula.terms import Term
from formreg.numerics.linalg.least_squares import LeastSquaresSolution
from formreg.postestimation.hypothesis.recoding import transfer_covariance
from formreg.selection.identification import check_candidates_exogenous

# A model, as indices into `SearchScope.terms` in the order in which the terms were added.
type TermIndices = list[int]
# The `scope=` or `keep=` argument: a formula or a list of term labels.
type TermsArgument = str | Formula | Iterable[str] | None


class SearchScope:
    """The design of `fit`'s terms plus `scope_terms`, on the rows that are complete for all.

    The design is coded by term subspace, so that every submodel is a subset of its columns. The
    terms in `keep` are never dropped. With `protect_powers`, `x` is a margin of `I(x^2)`.
    """

    def __init__(
        self,
        fit: SupportsWald,
        scope_terms: TermsArgument,
        keep: TermsArgument,
        protect_powers: bool,
    ) -> None:
        self.fit = fit
        candidate_terms = parse_terms(fit, scope_terms, "scope")
        if scope_terms is not None and not candidate_terms:
            raise OptionError("scope has no terms. Specify some, as in scope='~ x + z'.")
        check_candidates_exogenous(fit, candidate_terms)
        kept_terms = parse_terms(fit, keep, "keep")
        formula = fit.spec.formula.replace_terms(dict.fromkeys([*fit.spec.terms, *candidate_terms]))
        self.terms = formula.rhs.terms
        index_by_term = {term: index for index, term in enumerate(self.terms)}
        for term in kept_terms:
            if term not in index_by_term:
                suggestion = format_suggestion(term.label, formula.terms, "terms")
                raise FormulaError(
                    f"keep names {term.label}, which is not in the model or its scope. {suggestion}"
                )
        schema = fit.sample.source.get_schema_chunk() if fit.sample else fit.column_kinds
        self.margins = find_margin_indices(
            self.terms, check_flag("protect_powers", protect_powers), schema
        )
        self.initial_model: TermIndices = [index_by_term[term] for term in fit.spec.terms]
        self._kept_terms = {index_by_term[term] for term in kept_terms}
        self._term_degrees = [len(term.variables) for term in self.terms]

        self.sample, self.spec = fit.sample, fit.spec
        if len(self.terms) > len(fit.spec.terms):
            complete = fit.require_sample("a wider scope").include_variables(formula.variables)
            self.sample = fit.restrict_sample(complete)
            self.spec = DesignSpec.learn_from_sample(formula, self.sample, fit.spec)
        if not self.spec.uses_only_contrasts:
            self.sample = self.sample or fit.require_sample("recoding the terms")
            self.spec = replace(self.spec, by_subspace=True)
        self.row_counts = self.sample.metadata.row_counts if self.sample else fit.row_counts
        self.observation_count = fit.count_observations(self.row_counts)
        self.max_rank = round(self.observation_count) - fit.min_df_resid
        self.submodels = fit.create_submodel_evaluator(self.spec, self.sample)

        self.intercept_columns = [0] if formula.rhs.intercept else []
        absorbed = self.submodels.absorbed
        # The rank of the model without terms.
        self.base_rank = len(self.intercept_columns) + (absorbed.rank if absorbed else 0)
        self._subspace_terms = {term.key: term for term in self.spec.coded_terms}
        self._columns_by_subspace = dict(
            zip((term.key for term in self.spec.coded_terms), self.spec.column_ranges, strict=True)
        )
        self.columns_by_term = [self._list_term_columns(term) for term in self.terms]

    def _list_term_columns(self, term: Term) -> list[int]:
        """List the design columns that span `term`, except for an intercept column."""
        return [
            column
            for subspace in list_term_subspaces(term, self.spec.factors)
            for column in self._columns_by_subspace.get(subspace, ())
            if subspace or not self.intercept_columns
        ]

    @cached_property
    def has_disjoint_terms(self) -> bool:
        """Whether no two terms share a design column."""
        term_column_count = sum(map(len, self.columns_by_term))
        return term_column_count + len(self.intercept_columns) == self.spec.column_count

    @cached_property
    def required_terms(self) -> TermIndices:
        """The terms in `keep`, and their margins."""
        return sorted(self._kept_terms.union(*(self.margins[term] for term in self._kept_terms)))

    def keep_terms(self, terms: Iterable[Term]) -> None:
        """Add `terms` to those in `keep`. Call this before `required_terms` is read."""
        self._kept_terms.update(map(self.terms.index, terms))

    def _concatenate_columns(self, model: TermIndices) -> list[int]:
        """List the columns of `model`, repeating a column for each term that shares it."""
        return [*self.intercept_columns, *chain(*map(self.columns_by_term.__getitem__, model))]

    def list_columns(self, model: TermIndices) -> list[int]:
        """List the distinct design columns of `model`, including the intercept."""
        return list(dict.fromkeys(self._concatenate_columns(model)))

    def list_droppable_terms(self, model: TermIndices) -> list[int]:
        """List the terms of `model` that are neither kept nor a margin of another, by degree."""
        protected = self._kept_terms.union(*map(self.margins.__getitem__, model))
        droppable = [term for term in model if term not in protected]
        return sorted(droppable, key=self._term_degrees.__getitem__)

    def list_addable_terms(self, model: TermIndices) -> list[int]:
        """List the terms outside `model` whose margins are all in it."""
        present = set(model)
        absent = (term for term in range(len(self.terms)) if term not in present)
        return [term for term in absent if present.issuperset(self.margins[term])]

    def evaluate_neighbors(
        self, model: TermIndices, drops: Sequence[int], adds: Sequence[int]
    ) -> SubmodelStatistics:
        """Evaluate `model`, then it without each term in `drops`, then with each term in `adds`."""
        columns = self._concatenate_columns(model)
        dropped_columns = [self.columns_by_term[term] for term in drops]
        added_columns = [self.columns_by_term[term] for term in adds]
        if self.has_disjoint_terms:
            return self.submodels.evaluate_neighbors(columns, dropped_columns, added_columns)
        use_counts = Counter(columns)
        return self.submodels.evaluate_neighbors(
            list(use_counts),
            [[column for column in group if use_counts[column] == 1] for group in dropped_columns],
            [[column for column in group if column not in use_counts] for group in added_columns],
        )

    def build_formula(self, model: TermIndices) -> Formula:
        """Build the formula that has the terms of `model`."""
        return self.spec.formula.replace_terms(self.terms[term] for term in model)

    def fit_model(self, model: TermIndices) -> SupportsWald:
        """Fit `model` with the covariance options of the initial fit.

        A linear model whose columns are all in the scope's R factor needs no pass over the rows.
        """
        spec = self.spec.replace_terms(self.terms[term] for term in model)
        has_same_coding = all(
            self._subspace_terms[term.key].variables == term.variables for term in spec.coded_terms
        )
        if (
            isinstance(self.submodels, LinearSubmodelEvaluator)
            and self.intercept_columns
            and spec.uses_only_contrasts
            and has_same_coding
        ):
            column_ranges = (self._columns_by_subspace[term.key] for term in spec.coded_terms)
            columns, absorbed = np.array([*chain(*column_ranges)]), self.submodels.absorbed
            r_factor = self.submodels.r_factor.select_columns(
                np.append(columns, self.spec.column_count)
            )
            kinds = self.sample.metadata.column_kinds if self.sample else self.fit.column_kinds
            fit = replace(
                self.fit,
                spec=spec,
                row_counts=self.row_counts,
                column_kinds=kinds,
                sample=self.sample,
                solution=LeastSquaresSolution(r_factor, spec.resolution),
                covariance_options=CovarianceOptions(),
                robust_covariance=None,
                absorbed=absorbed.select_columns(columns) if absorbed else None,
            )
        else:
            fit = self.fit.refit(spec, self.sample or self.fit.require_sample("recoding the terms"))
        return apply_robust_covariance(fit, self.fit.covariance_options)

    def fit_model_by_subspace(self, model: TermIndices) -> SupportsWald:
        """Fit `model` as `fit_model` does, coded so that dropping a term only removes columns."""
        spec = self.spec.replace_terms(self.terms[term] for term in model)
        if spec.uses_only_contrasts:
            is_initial_fit = self.sample is self.fit.sample and model == self.initial_model
            return self.fit if is_initial_fit else self.fit_model(model)
        sample = self.sample or self.fit.require_sample()
        fit = self.fit.refit(replace(spec, by_subspace=True), sample)
        if len(self.fit.covariance_options.clusters) > 1:
            return transfer_covariance(self.fit_model(model), fit)
        return apply_robust_covariance(fit, self.fit.covariance_options)

    def describe_excluded_rows(self) -> list[str]:
        """Return a note if missing values in the scope's other variables exclude rows."""
        excluded_count = self.fit.nobs - self.row_counts.used_count
        if not excluded_count:
            return []
        return [
            f"All models use the {self.row_counts.used_count:,} rows that are complete over the "
            f"whole scope ({excluded_count:,} fewer)."
        ]


def format_terms_argument(terms: TermsArgument, option: str) -> str | None:
    """Return `terms` as formula text. `option` is the parameter name for error messages."""
    if terms is None or isinstance(terms, str):
        return terms
    if not isinstance(terms, Iterable) or type(terms).__module__.startswith("formulaic"):
        return str(Formula(terms))
    labels = sorted(terms) if isinstance(terms, set) else list(terms)
    if isinstance(terms, Mapping) or not all(isinstance(label, str) for label in labels):
        raise OptionError(
            f"{option} must be a formula or a list of terms, such as ['x', 'x:z']. R's lower scope "
            "is keep=."
        )
    return " + ".join(labels) or "1"


def parse_terms(fit: SupportsWald, terms: TermsArgument, option: str) -> tuple[Term, ...]:
    """Parse `terms`, where a dot means the terms of `fit` or, if it has none, all other columns."""
    text = format_terms_argument(terms, option)
    if text is None:
        return ()
    update, formula = convert_partial_formula(text), fit.spec.formula
    if update.random_terms or update.error_terms:
        raise OptionError(
            f"{option}={str(text)!r} has a random-effects or Error() term, but only fixed terms "
            "are selected. Remove it; the model's own random terms are always kept."
        )
    if update.absorbed_terms or update.endogenous_terms:
        raise OptionError(
            f"{option}={str(text)!r} has a part after a bar, but only covariates are selected. "
            "Remove it; the model's own absorbed effects and instruments are always kept."
        )
    if not formula.rhs.exogenous_terms and fit.sample is not None and update.has_dot:
        response = formula.response.label if formula.response else ""
        all_columns = Formula(f"{response} ~ .{formula.rhs.format_later_parts()}")
        formula = expand_dot(all_columns, fit.sample.source)
    # Without the later parts, `terms` may name an endogenous term.
    first_part = replace(
        formula.rhs, terms=formula.rhs.exogenous_terms, declared_endogenous=(), absorbed_terms=()
    )
    return Formula.from_parts(formula.response, first_part).update(update).rhs.terms
