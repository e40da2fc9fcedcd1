"""The delta method, and linear hypotheses given as matrices."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special

import formreg as fr

FUNCTION_BY_EXPRESSION = {
    "x / z": lambda b: b["x"] / b["z"],
    "-x:g[T.b] * 2 + (Intercept)": lambda b: -b["x:g[T.b]"] * 2 + b["Intercept"],
    "z^2 - 2**x + x^z": lambda b: b["z"] ** 2 - 2 ** b["x"] + b["x"] ** b["z"],
    "log(w) * log(x)": lambda b: b["log(w)"] * np.log(b["x"]),
    "exp(g[T.b]:x) / sqrt(abs(z))": lambda b: np.exp(b["x:g[T.b]"]) / np.sqrt(abs(b["z"])),
    "qlogis(pnorm(z)) + plogis(x)": lambda b: special.logit(special.ndtr(b.z)) + special.expit(b.x),
    **{
        f"{name}(x)": lambda b, name=name: getattr(np, name)(b["x"])
        for name in ("expm1", "log1p", "log2", "log10", "sin", "cos", "tan", "atan", "tanh")
    },
}


@pytest.mark.parametrize("expression", FUNCTION_BY_EXPRESSION)
def test_standard_error_matches_numerical_gradient(d, expression):
    model, function = (
        fr.lm("y ~ x * g + z + log(w)", d, vcov="HC1"),
        FUNCTION_BY_EXPRESSION[expression],
    )
    coefficients, steps = model.coef, 1e-6 * np.eye(model.rank)
    gradient = (
        np.array([function(coefficients + h) - function(coefficients - h) for h in steps]) / 2e-6
    )
    expected = [function(coefficients), np.sqrt(gradient @ model.vcov @ gradient)]
    assert_allclose(model.estimate(expression).loc[expression, ["estimate", "se"]], expected, 1e-7)


def test_coefficient_names_reproduce_tidy(d):
    model = fr.glm("event ~ poly(x, 2) * g + cut(z, 2)", d, "binomial")
    table = model.estimate(list(model.coef.index), level=0.9)
    pd.testing.assert_frame_equal(table.to_frame(), model.tidy(0.9))


def test_aliased_or_undefined_expression_is_nan_with_note(d):
    model = fr.lm("y ~ x + double + z", d.assign(double=2 * d.x))
    table = model.estimate(["double", "double^2 + z", "log(z)", "x", "exp(x + 2 * double)"])
    assert table["se"].isna().tolist() == [True, True, True, False, False]
    assert "aliased coefficient: 'double', 'double^2 + z'" in table.notes[0]
    assert "'log(z)'" in table.notes[1]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x / zz", "no coefficient 'zz'"),
        ("g", r"g\[T.b\]"),
        ("gamma(x)", r"no coefficient 'gamma\(x\)'"),
        ("x > 1", "operators"),
        ("1 + 2", "must involve a coefficient"),
        ("x +", "expression"),
        ([], "expressions must be"),
        (3, "expressions must be"),
    ],
)
def test_invalid_expression_is_named(d, expression, message):
    with pytest.raises(fr.FormregError, match=message):
        fr.lm("y ~ x + g", d).estimate(expression)


def test_matrix_hypothesis_equals_its_equations(d):
    model = fr.lm("y ~ x + z + u", d, vcov="HC3")
    expected = model.test(["x - 2 * z = 4", "u = 0"])
    assert model.test([[0, 1, -2, 0], [0, 0, 0, 1]], [4, 0]) == expected
    assert model.test(pd.DataFrame({"u": [0, 1], "z": [-2, 0], "x": [1, 0]}), [4, 0]) == expected
    assert model.test(np.array([0, 0, 0, 1])) == model.test("u = 0")


@pytest.mark.parametrize(
    ("hypothesis", "rhs", "message"),
    [
        ([[1, 0, 0]], None, r"shape \(1, 3\)"),
        ([[0, np.nan]], None, "finite"),
        ([[0, 1]], [1, 2], "rhs has shape"),
        ("x = 0", 1, "requires a matrix"),
        (pd.Series({"xx": 1}), None, "no coefficient 'xx'"),
    ],
)
def test_invalid_matrix_is_named(d, hypothesis, rhs, message):
    with pytest.raises(fr.OptionError, match=message):
        fr.lm("y ~ x", d).test(hypothesis, rhs)
