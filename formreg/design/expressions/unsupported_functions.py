"""The formreg equivalents of R functions that a formula does not support."""

_NATURAL_SPLINE = "Use a regression spline with fixed degrees of freedom, such as ns(x, df=4)."
_NO_EQUIVALENT = "formreg has no equivalent"

ADVICE_BY_R_FUNCTION = {
    name: advice
    for names, advice in {
        "s lo loess pspline smooth.spline rcs rcspline.eval nsk naturalSpline": _NATURAL_SPLINE,
        "te ti t2": "Use a product of regression splines, such as ns(x, df=4) * ns(z, df=4).",
        "bSpline": "Use bs(x, df=5).",
        "lsp": "Use bs(x, knots=c(1, 2), degree=1).",
        "pol": "Use poly(x, 2, raw=TRUE).",
        "polym": "Use poly(x, z, degree=2).",
        "catg strat as_factor i": "Use factor(g).",
        "scored": "Use ordered(g).",
        "fct_relevel": "Use relevel(g, ref='b'), or factor(g, levels=).",
        "reorder fct_reorder fct_rev": "Use factor(g, levels=), with the levels in order.",
        "fct_explicit_na fct_na_value_to_level": "Use addNA(g).",
        "droplevels fct_drop": "Use factor(g), which drops the levels that have no rows.",
        "cut2 ntile findInterval": "Use cut(x, breaks), where breaks may call quantile().",
        "if_else case_when recode Recode": "Use ifelse(test, yes, no).",
        "paste paste0": "Use interaction(a, b).",
        "as.double unclass": "Use as.numeric(x).",
        "as.logical": "Use a comparison, such as I(x != 0).",
        "str_to_lower casefold": "Use tolower(g).",
        "str_to_upper": "Use toupper(g).",
        "str_trim": "Use trimws(g).",
        "logit qlogis": "Use log(p / (1 - p)).",
        "plogis": "Use I(1 / (1 + exp(-x))).",
        "var": "Use sd(x)^2.",
        "contr.Sum": "Use contr.sum.",
        "contr.Treatment": "Use contr.treatment.",
        "contr.Helmert": "Use contr.helmert.",
        "cluster": "Use the cluster= option of lm or glm.",
        "Surv strata frailty tt": f"{_NO_EQUIVALENT}: it fits no survival or conditional models.",
        "Error": "Add Error(...) to the formula of aov with +, outside any call.",
        "l L": "Use lag(x, k, by=, time=).",
        "d D": "Use diff(x, k, by=, time=).",
        "cumsum ave": f"{_NO_EQUIVALENT}: compute it as a column first.",
    }.items()
    for name in names.split()
}
