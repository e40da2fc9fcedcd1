"""The peers that run in another interpreter. Only the `--peer-python` worker imports them."""

import formulaic
import glum
import gpboost
import mixedlm
import numpy as np
import pyfixest

from benchmarks.simulated import add_factors, add_glm_responses, simulate_numeric


def fit_pyfixest(formula, table, **options):
    """Return the estimates and standard errors."""
    return pyfixest.feols(formula, table, **options).tidy().iloc[:, :2]


def fit_glum_logistic(table, response, predictors):
    """Return the coefficients, without the intercept."""
    model = glum.GeneralizedLinearRegressor(
        family="binomial", alpha=0, drop_first=True, gradient_tol=1e-8
    )
    return model.fit(table[predictors], table[response]).coef_


def fit_mixedlm(formula, table, family):
    """Return the maximum-likelihood estimates of the fixed effects, and their standard errors."""
    if family == "gaussian":
        fit = mixedlm.lmer(formula, table, REML=False)
    else:
        family_class = getattr(mixedlm.families, family.capitalize())
        fit = mixedlm.glmer(formula, table, family_class())
    return np.column_stack([fit.beta, np.sqrt(np.diag(fit.vcov()))])


def fit_gpboost(fixed_formula, table, groupings, family):
    """Return the estimates and standard errors, with a random intercept for each of `groupings`."""
    response, design = formulaic.model_matrix(fixed_formula, table, output="numpy")
    model = gpboost.GPModel(
        "bernoulli_logit" if family == "binomial" else family,
        np.column_stack([table[name].cat.codes for name in groupings]),
    )
    # With the default of 1e-6, an estimate can be off by a tenth of its standard error.
    model.fit(np.ravel(response), np.asarray(design), {"delta_rel_conv": 1e-8})
    return model.get_coef(std_err=True).T


# A long job runs once, so its time must not include the libraries' first-call initialization.
_WARMUP_TABLE = add_glm_responses(add_factors(simulate_numeric(200, 2), g=10))
for _vcov in ("iid", "HC3"):
    fit_pyfixest("y ~ x1 + x2", _WARMUP_TABLE, vcov=_vcov)
fit_glum_logistic(_WARMUP_TABLE, "event", ["x1", "x2"])
for _family, _response in (("gaussian", "y"), ("binomial", "event")):
    fit_mixedlm(f"{_response} ~ x1 + (1 | g)", _WARMUP_TABLE, _family)
    fit_gpboost(f"{_response} ~ x1", _WARMUP_TABLE, ["g"], _family)
