"""The calls that address each finding of `check()`, limited to those that accept the model."""

import json
from functools import cached_property

from formreg.estimators.protocols import ScoreRows
from formreg.formula.formula import Formula
from formreg.formula.parts import list_formula_parts
from formreg.formula.syntax import Name


def _quote_text(text: str) -> str:
    """Return `text` as a string literal."""
    return json.dumps(text, ensure_ascii=False)


def format_fit_arguments(formula: Formula) -> str:
    """Return the arguments of a suggested fit of `formula`, in which ... stands for the data."""
    return f"{_quote_text(str(formula))}, ..."


def _format_advice(calls: list[str]) -> str:
    """Return a sentence that suggests each of `calls`."""
    *first_calls, last_call = calls
    return f"Try {', '.join(first_calls)}{' or ' if first_calls else ''}{last_call}."


class Remedies:
    """The advice for the model of `rows`. In a suggested call, ... stands for formula and data.

    If the model `has_other_responses`, a call that accepts only one gets a formula of its own.
    """

    def __init__(self, rows: ScoreRows, has_other_responses: bool) -> None:
        self._rows, self._fit = rows, rows.result
        self._formula = self._fit.spec.formula
        # Only lm and glm accept absorbed effects or instruments.
        self._has_one_part = not list_formula_parts(self._formula)
        self._is_plain_least_squares = self._has_one_part and not self._fit.response.has_family
        self._fit_arguments, self._boxcox_call = "...", "boxcox()"
        if has_other_responses and (response := self._formula.response):
            self._fit_arguments = format_fit_arguments(self._formula)
            self._boxcox_call = f"update({_quote_text(f'{response.label} ~ .')}).boxcox()"

    @property
    def _robust_vcov_call(self) -> str:
        """The call for a heteroskedasticity-consistent covariance that the model can afford."""
        return f'update(vcov="{"HC3" if self._fit.has_leverages else "HC1"}")'

    @property
    def _robustness_note(self) -> str:
        """A sentence saying that the model's covariance is valid despite the finding."""
        return f"The standard errors account for that: {self._fit.covariance.description}."

    @cached_property
    def _transform_calls(self) -> list[str]:
        """The suggestion of a Box-Cox transform, if the model and its response allow one."""
        frame, rhs = self._rows.frame, self._formula.rhs
        if not (self._is_plain_least_squares and rhs.intercept and not rhs.offsets):
            return []
        is_positive = self._fit.get_observations(frame).y[frame.get_row_indexer()].min() > 0
        return [f"the transform that {self._boxcox_call} estimates"] if is_positive else []

    def advise_on_variance(self) -> str:
        """Return the advice on errors of unequal variance."""
        if self._fit.robust_covariance:
            return self._robustness_note
        calls = [self._robust_vcov_call]
        factor_names = [
            variable.node.name
            for variable in self._formula.variables
            if variable.key in self._fit.spec.factors and isinstance(variable.node, Name)
        ]
        if self._is_plain_least_squares:
            grouping = f'"{factor_names[0]}"' if len(factor_names) == 1 else "..."
            gls_call = f"fr.gls({self._fit_arguments}, variance_by={grouping})"
            calls.append(f"{gls_call} for a variance in each group")
        return _format_advice([*calls, *self._transform_calls])

    def advise_on_autocorrelation(self) -> str:
        """Return the advice on serially correlated errors."""
        options = self._fit.covariance_options
        if options.kind == "HAC":
            return self._robustness_note
        if options.clusters:
            return (
                "Clustered standard errors account for that within each cluster, but not between "
                "clusters."
            )
        calls = ['update(vcov="HAC")']
        if self._is_plain_least_squares:
            calls.append(f'fr.gls({self._fit_arguments}, correlation="ar1")')
        vcov_argument = ', vcov="HC1"' if options.kind in ("HC2", "HC3") else ""
        return (
            f"If the rows are in time order, try {' or '.join(calls)}; if they are grouped, "
            f"update(cluster=...{vcov_argument})."
        )

    def advise_on_normality(self) -> str:
        """Return the advice on errors that are not normal."""
        calls = ["bootstrap() for intervals"]
        if self._is_plain_least_squares:
            calls.append(f"fr.rlm({self._fit_arguments}) for heavy tails")
        return _format_advice([*calls, *self._transform_calls])

    def advise_on_linearity(self) -> str:
        """Return the advice on a mean that is not linear in the columns."""
        link_calls = ["update(link=...)"] if self._fit.response.has_family else []
        term_calls = ["poly() or ns() terms", "interactions"]
        return _format_advice([*term_calls, *link_calls, *self._transform_calls])

    def advise_on_dispersion(self) -> str:
        """Return the advice on a variance above that of the GLM's family."""
        fit = self._fit
        if fit.robust_covariance:
            return self._robustness_note
        if fit.response.fixed_theta is not None:
            return _format_advice(["update(theta=None), which estimates theta"])
        if fit.estimates_shape:
            return _format_advice([self._robust_vcov_call])
        is_binomial = fit.response.family.base_name == "binomial"
        families = ["quasibinomial"] if is_binomial else ["quasipoisson", "negative_binomial"]
        return _format_advice([f'update(family="{family}")' for family in families])

    def advise_on_outliers(self) -> str:
        """Return the advice on a row with a large residual."""
        advice = "Check it for a data error, and compare a fit without it, by update(subset=...)."
        if self._is_plain_least_squares:
            arguments = self._fit_arguments
            advice += f" fr.rlm({arguments}) and fr.rq({arguments}) resist outliers."
        return advice

    def advise_on_collinearity(self) -> str:
        """Return the advice on terms whose separate effects are imprecise."""
        response, calls = self._fit.response, ["step() to drop some"]
        if self._is_plain_least_squares:
            calls.append(f"fr.ridge({self._fit_arguments})")
        elif self._has_one_part and response.family.name != "negative_binomial":
            default_link = response.family.link_names[0]
            link_note = f", which has the {default_link} link" * (
                response.link.name != default_link
            )
            calls.append(f'fr.ridge(..., family="{response.family.name}"){link_note}')
        return f"Their separate effects are imprecise. {_format_advice(calls)}"
