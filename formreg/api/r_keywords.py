"""TypeErrors that name the formreg equivalent of an R keyword argument."""

from collections.abc import Collection, Iterable

# In `_ADVICE`, this matches every function that takes a formula and data.
_ANY_FITTING_FUNCTION = "<fit>"
_PENALIZED_FUNCTIONS = "group_lasso ridge lasso elastic_net"

# R keyword, in lower case with underscores -> the formreg parameters that can replace it.
_RENAMED = {
    keyword: parameters.split()
    for keywords, parameters in {
        "newdata newx new_data": "data",
        "type": "scale kind",
        "se_fit": "se",
        "conf_level": "level",
        "lambda": "penalty",
        "nfolds nfold foldid segments k": "folds",
        "ncomp": "components",
        "nvmax": "max_size",
        "force_in": "keep",
        "specs spec": "names",
        "var": "name",
        "which": "kind",
        "hypothesis_matrix": "hypothesis",
        "lag": "lags",
        "file out": "path",
        "column_labels": "names",
    }.items()
    for keyword in keywords.split()
}

# (R keywords, formreg functions, advice). The first matching entry applies, before `_RENAMED`.
_ADVICE = [
    ("offset", _ANY_FITTING_FUNCTION, "Write offset() in the formula: y ~ x + offset(z)."),
    ("offset newoffset", "predict", "Put the columns of the formula's offset() in data."),
    ("na_action na_rm", _ANY_FITTING_FUNCTION, "Use missing='drop' or missing='raise'."),
    ("na_action na_rm", "predict", "A row with a missing input is always predicted as NaN."),
    (
        "contrasts contrasts_arg",
        _ANY_FITTING_FUNCTION,
        "Write C() in the formula: C(g, contr.sum).",
    ),
    ("type", "predict means pairwise contrasts", "Use scale='response' or scale='link'."),
    ("type", "lm glm", "For robust standard errors, use vcov='HC0' to 'HC3'."),
    ("alpha", _PENALIZED_FUNCTIONS, "Use elastic_net with l1_ratio= for glmnet's alpha."),
    (
        "alpha",
        "predict confint tidy means pairwise contrasts slopes",
        "Use level=, which is 1 - alpha.",
    ),
    ("lambda", _PENALIZED_FUNCTIONS, "Use penalty= for one value, or penalties= for a sequence."),
    ("nlambda lambda_min_ratio", _PENALIZED_FUNCTIONS, "Pass the sequence as penalties=."),
    ("s lambda", "predict tidy", "Use penalty= in the fit or in update(), before this call."),
    ("ncomp", "predict", "Use components= in the fit or in update(), before this call."),
    ("intercept", "lm glm model_matrix", "Write 0 + in the formula to remove the intercept."),
    ("scale", "pcr knn", "Use standardize=."),
    ("validation", "pcr", "Use components='cv', with folds=."),
    ("family", "lm", "Use glm, which takes family=."),
    ("family", "lmer", "Use glmer, which takes family=."),
    ("tau", "rq", "Use quantile=."),
    ("method", "rq", "There is no equivalent: the solution is always exact."),
    ("method", "gls", "Use reml=True or reml=False."),
    ("form", "gls", "Use group= and time=."),
    ("method", "polr", "Use link=, where R's 'logistic' is 'logit'."),
    ("hess", "polr multinom", "Standard errors are always computed."),
    ("trace reltol abstol maxnwts", "multinom", "Omit it: the fit converges fully and silently."),
    ("nominal", "polr", "There is no equivalent: check() tests for separate slopes."),
    ("nagq", "glmer", "Use quadrature_points=."),
    ("ddf lmer_df", "anova summary tidy test means pairwise", "Use df= in lmer or in update()."),
    ("re_form", "predict", "Use random_effects=False, for a mixed model."),
    ("allow_new_levels", "predict", "An unseen group always gets random effects of 0."),
    ("k", "step", "Use criterion='aic' for k=2, or criterion='bic' for k=log(n)."),
    ("test", "step", "Use criterion='p', with enter= and stay=."),
    (
        "test test_statistic",
        "anova drop1 add1 test",
        "There is no equivalent: the test is chosen from the model's family and covariance.",
    ),
    ("method", "best_subsets", "The search is exhaustive. For others, use step(direction=)."),
    ("method", "pairwise", "Use adjust= to choose the p-value adjustment."),
    ("method interaction", "contrasts", "Use contrasts=, such as 'poly' or 'interaction'."),
    ("ref", "pairwise", "Use control= with the name of the level."),
    ("r nsim", "bootstrap", "Use replicates=."),
    ("sim type", "bootstrap", "Use method=, such as 'case' or 'parametric'."),
    ("parm", "confint", "Select rows of the result with .loc."),
    ("conf_int", "tidy", "The columns lower and upper are always included; see level=."),
    ("rhs", "test", "Write the value in hypothesis=, as in 'x = 2'."),
    (
        "vcov white_adjust",
        "anova test summary confint tidy means pairwise contrasts slopes",
        "Use vcov= in the fit or in update(), before this call.",
    ),
    ("vcov cluster lags", _ANY_FITTING_FUNCTION, "Only lm and glm have sandwich covariances."),
    ("correlation variance_by", "lm glm", "Use gls, which takes correlation= and variance_by=."),
    ("tau quantile", "lm glm rlm", "Use rq, which takes quantile=."),
    ("correlation", "summary", "Compute it from the model's vcov."),
    ("newdata", "augment", "Use predict(data)."),
]

# R keywords for which some function has neither a parameter nor advice.
_UNSUPPORTED = {
    *("method", "model", "x", "y", "qr", "singular_ok", "start", "etastart", "mustart", "control"),
    *("maxit", "epsilon", "thresh", "tol", "init_theta", "steps", "scale", "nbest", "force_out"),
    *("really_big", "penalty_factor", "type_measure", "lower_limits", "upper_limits", "relax"),
    *("terms", "dispersion", "pred_var", "xlev", "evaluate", "cov_reduce", "weights", "scope"),
    *_RENAMED,
    *(keyword for keywords, _, _ in _ADVICE for keyword in keywords.split()),
}


def _find_advice(function_name: str, keyword: str, parameters: Collection[str]) -> str | None:
    """Return the advice for `keyword`, or None if it is not a known R keyword."""
    normalized = keyword.lower().replace(".", "_").rstrip("_")
    matching_names = {function_name}
    if "formula" in parameters and "data" in parameters:
        matching_names.add(_ANY_FITTING_FUNCTION)
    for keywords, function_names, advice in _ADVICE:
        if normalized in keywords.split() and matching_names & {*function_names.split()}:
            return advice
    for parameter in (normalized, *_RENAMED.get(normalized, ())):
        if parameter in parameters:
            return f"Use {parameter}=."
    if normalized in _UNSUPPORTED:
        return f"There is no equivalent of this R argument in {function_name}()."
    return None


def check_r_keywords(
    function_name: str, keywords: Iterable[str], parameters: Collection[str]
) -> None:
    """Raise TypeError if one of `keywords` is an R keyword that is not in `parameters`."""
    for keyword in keywords:
        if keyword not in parameters and (
            advice := _find_advice(function_name, keyword, parameters)
        ):
            raise TypeError(
                f"{function_name}() got an unexpected keyword argument {keyword!r}. {advice}"
            )
