"""Errors for R's keywords and functions."""

import inspect
import pickle
import re

import pytest

import formreg as fr


@pytest.mark.parametrize(
    ("function", "keyword", "expected"),
    [
        (fr.lm, "offset", "offset()"),
        (fr.glm, "na.action", "missing="),
        (fr.model_matrix, "contrasts_arg", "C()"),
        (fr.lasso, "alpha", "l1_ratio="),
        (fr.ridge, "lambda_", "penalty="),
        (fr.elastic_net, "nfolds", "folds="),
        (fr.pcr, "ncomp", "components="),
        (fr.glm, "mustart", "no equivalent"),
    ],
)
def test_function_error_suggests_equivalent_of_r_keyword(d, function, keyword, expected):
    with pytest.raises(TypeError, match=re.escape(expected)):
        function("y ~ x", d, **{keyword: 1})


@pytest.mark.parametrize(
    ("method", "keyword", "expected"),
    [
        ("predict", "newdata", "data="),
        ("predict", "type", "scale="),
        ("predict", "se.fit", "se="),
        ("resid", "type", "kind="),
        ("confint", "alpha", "level="),
        ("step", "k", "criterion="),
        ("anova", "test", "no equivalent"),
        ("best_subsets", "nvmax", "max_size="),
        ("update", "offset", "offset()"),
        ("update", "na_action", "missing="),
    ],
)
def test_method_error_suggests_equivalent_of_r_keyword(d, method, keyword, expected):
    for model in (fr.lm("y ~ x", d), fr.glm("count ~ x", d, "poisson")):
        with pytest.raises(TypeError, match=re.escape(expected)):
            getattr(model, method)(**{keyword: 1})


def test_decorator_preserves_signature_and_pickling():
    assert list(inspect.signature(fr.glm).parameters)[:3] == ["formula", "data", "family"]
    assert pickle.loads(pickle.dumps(fr.lm)) is fr.lm


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ s(x, bs='cr')", "ns("),
        ("y ~ mgcv::te(x, z)", "ns("),
        ("y ~ pol(x, 2)", "poly("),
        ("Surv(y, event) ~ x", "no equivalent"),
        ("y ~ x + strata(g)", "no equivalent"),
    ],
)
def test_formula_error_suggests_equivalent_of_r_function(d, formula, expected):
    with pytest.raises(fr.FormulaError, match=re.escape(expected)):
        fr.lm(formula, d)
