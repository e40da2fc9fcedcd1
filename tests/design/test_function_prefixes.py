"""A built-in function with an `np.` or `numpy.` prefix behaves as it does without one."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import formreg as fr


@pytest.mark.parametrize("function", ["rank", "np.rank"])
def test_unpickled_model_keeps_the_ranks_of_the_fit(d, function):
    # Ranks include the incomplete rows, which a pickle could otherwise omit.
    d.loc[::5, "z"] = None
    model = pickle.loads(pickle.dumps(fr.lm(f"y ~ {function}(x) + z", d)))
    expected = fr.lm("y ~ x_rank + z", d.assign(x_rank=d.x.rank()))
    assert_allclose(model.residuals, expected.residuals)
    assert_allclose(model.update(vcov="HC1").coef, expected.coef)


@pytest.mark.parametrize("function", ["rank", "np.rank"])
def test_cross_validation_refuses_rank(d, function):
    model = fr.lm(f"y ~ {function}(x)", d)
    with pytest.raises(fr.FormregError, match="rank of a row depends on the other rows"):
        fr.cross_validate(model, folds=3)


def test_prefixed_b_spline_warns_beyond_its_boundary_knots(d):
    model = fr.lm("y ~ np.bs(x, df=4)", d)
    with pytest.warns(fr.FormregWarning, match="beyond the knots"):
        model.predict({"x": [d.x.max() + 1]})


@pytest.mark.parametrize("function", ["np.log", "numpy.log"])
def test_prefixed_logarithm_is_back_transformed(d, function):
    means = fr.lm(f"{function}(w) ~ g", d).means("g", scale="response")
    assert_allclose(means["estimate"], np.exp(np.log(d.w).groupby(d.g).mean()))


@pytest.mark.parametrize("center", ["quantile(x, .5)", "np.quantile(x, .5)", "np.mean(x)"])
def test_centered_column_counts_as_the_column_for_margins(d, center):
    model = fr.lm(f"y ~ I(x - {center}) + g + x:g + I(x^2)", d, hierarchy="require")
    assert set(model.drop1().index[1:]) == {model.terms[-1], "I(x^2)"}
