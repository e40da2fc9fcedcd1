"""The group lasso: its objective, its invariances, and its tuning."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import orth

import formreg as fr
from formreg.numerics.solvers import group_lasso as group_lasso_solver
from tests.datasets import simulate_dataset

FORMULA = "y ~ g * x + g * h + poly(z, 2)"
RECODED_FORMULA = (
    "y ~ poly(I(z / 50 - 3), 2, raw=True) + C(h, contr.sum) * C(g, contr.helmert)"
    " + C(g, contr.helmert) * I(1000 - 7 * x)"
)


def simulate_empty_cells(seed=0):
    """Simulate data with one empty cell of g:h, and a level of h that has a single row."""
    data = simulate_dataset(seed=seed)
    data["y"] += 2.0 * ((data.g == "c") & (data.h == "h02"))
    data = data[(data.g != "a") | (data.h != "h00")].reset_index(drop=True)
    data.loc[5, "h"] = "rare"
    return data


def assert_kkt_conditions(model, data, weights=None):
    """Assert that `model` minimises the documented objective, in bases that are computed here."""
    weights = np.ones(len(data)) if weights is None else np.asarray(weights)
    root_weights = np.sqrt(weights / weights.sum())
    design = model.model_matrix().to_numpy() * root_weights[:, None]
    term_indices = model._result.spec.term_index_by_column
    residuals = model.residuals.to_numpy() * root_weights
    variables = [set(term.split(":")) for term in model.terms]
    effects, fitted = [], model.fitted.to_numpy() * root_weights
    assert abs(residuals @ root_weights) < 1e-10
    for index, norm in enumerate(model._result.term_norms):
        margins = [other for other, names in enumerate(variables) if names < variables[index]]
        margin_basis = orth(design[:, np.isin(term_indices, [-1, *margins])], 1e-10)
        columns = design[:, term_indices == index]
        basis = orth(columns - margin_basis @ (margin_basis.T @ columns), 1e-10)
        gradient = basis.T @ residuals / (model.penalty * np.sqrt(basis.shape[1]))
        assert np.linalg.norm(gradient) <= 1 + 1e-6
        assert norm == 0 or np.linalg.norm(gradient) >= 1 - 1e-6
        effects.append(basis @ gradient * norm)
    assert_allclose(sum(effects), fitted - root_weights * (root_weights @ fitted), atol=1e-6)


@pytest.mark.parametrize("penalty", [0.5, 0.08, 0.002])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_solution_satisfies_kkt_conditions(penalty, is_weighted):
    data = simulate_empty_cells()
    weights = data.w if is_weighted else None
    model = fr.group_lasso(FORMULA, data, penalty=penalty, weights=weights)
    assert_kkt_conditions(model, data, weights)


@pytest.mark.parametrize("seed", range(4))
def test_solution_with_more_columns_than_rows_satisfies_kkt_conditions(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(25, 8)) + rng.normal(size=(25, 1))).add_prefix("x")
    data = data.join(pd.DataFrame(rng.choice(list("abcd"), (25, 4))).add_prefix("g"))
    data["y"] = data.x0 * data.x1 + (data.g0 == "a") + rng.normal(size=25)
    formula = "y ~ (x0 + x1 + x2 + g0 + g1)^2 + ."
    assert_kkt_conditions(fr.group_lasso(formula, data, penalty=10 ** -(1 + seed / 2)), data)


def test_newton_and_proximal_gradient_give_the_same_path(monkeypatch):
    data = simulate_dataset()
    expected = fr.group_lasso(FORMULA, data, penalty=0.1).path
    monkeypatch.setattr(group_lasso_solver, "_MAX_CONDITION_NUMBER", 0)
    actual = fr.group_lasso(FORMULA, data, penalty=0.1).path
    assert_allclose(actual, expected, atol=1e-8)
    assert ((actual == 0) == (expected == 0)).all(axis=None)
    assert not actual.iloc[0, 1:].any() and actual.iloc[1, 1:].any()


def test_unconverged_fit_raises(monkeypatch):
    monkeypatch.setattr(group_lasso_solver, "_MAX_CONDITION_NUMBER", 0)
    monkeypatch.setattr(group_lasso_solver, "_MAX_NEWTON_ITERATIONS", 1)
    with pytest.raises(fr.FitError, match="did not converge"):
        fr.group_lasso(FORMULA, simulate_dataset(), penalty=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_tuned_fit_is_invariant_to_coding_unit_and_origin(seed):
    data = simulate_empty_cells(seed)
    expected = fr.group_lasso(FORMULA, data, folds=4, weights="w")
    actual = fr.group_lasso(RECODED_FORMULA, data, folds=4, weights="w")
    for column in ("penalty", "error", "se", "terms"):
        assert_allclose(actual.cv[column], expected.cv[column])
    assert_allclose(actual.fitted, expected.fitted, atol=1e-7)
    assert len(actual.selected_terms) == len(expected.selected_terms)


@pytest.mark.parametrize(
    "formula",
    ["y ~ I(x^2) + x + z + I(x * z)", "y ~ poly(x, 2) + g + x:g + I(x^3)", "y ~ g / x + z"],
)
@pytest.mark.parametrize("scale", [1e-40, 1e40])
def test_powers_and_nested_terms_are_invariant_to_origin_and_unit(formula, scale):
    data = simulate_dataset().assign(y=lambda data: data.y + data.x**2)
    moved = data.assign(x=(data.x + 20) * scale, z=data.z - 1e3, y=data.y * scale)
    expected = fr.group_lasso(formula, data, penalty=0.03)
    actual = fr.group_lasso(formula, moved, penalty=0.03 * scale)
    assert_allclose(actual.fitted / scale, expected.fitted, atol=1e-7)


def test_single_column_terms_give_the_lasso():
    data = simulate_dataset().assign(copy=lambda data: 3 - 2 * data.x, constant=4.0)
    formula = "y ~ x + z + u + copy + constant"
    actual, expected = (fit(formula, data, penalty="1se") for fit in (fr.group_lasso, fr.lasso))
    for column in expected.cv.columns:
        assert_allclose(actual.cv[column], expected.cv[column])
    assert_allclose(actual.coef, expected.coef, atol=1e-9)
    assert actual.selected_terms == ["x", "z"]


def test_zero_penalty_gives_least_squares():
    data = simulate_empty_cells()
    assert_allclose(fr.group_lasso(FORMULA, data, penalty=0).fitted, fr.lm(FORMULA, data).fitted)


def test_selected_interaction_brings_its_margins():
    data = simulate_dataset(400).assign(y=lambda data: 3 * data.x * data.z + data.y / 10)
    model = fr.group_lasso("y ~ x * z + g + u", data, penalty=1)
    assert model.selected_terms == ["x", "z", "x:z"]
    assert list(model.coef.index[model.coef != 0]) == ["Intercept", "x", "z", "x:z"]
    assert "only as a margin" in str(model.summary())
    assert_allclose(model.model_matrix() @ model.coef, model.fitted)


def test_validation_error_is_that_of_separate_fits_to_each_training_fold():
    data = simulate_dataset().assign(fold=lambda data: data.index % 3)
    model = fr.group_lasso("y ~ g * x + h", data, penalties=[0.1], folds="fold", weights="w")
    loss = 0.0
    for fold, held_out in data.groupby("fold"):
        fit = fr.group_lasso("y ~ g * x + h", data[data.fold != fold], penalty=0.1, weights="w")
        loss += held_out.w @ (held_out.y - fit.predict(held_out)) ** 2
    assert_allclose(model.cv["error"], loss / data.w.sum())


def test_prediction_in_empty_cell_is_nan_only_if_the_interaction_is_selected(tmp_path):
    data = simulate_empty_cells()
    new_rows = pd.DataFrame({"g": ["a", "b"], "h": "h00", "x": 0.0, "z": 0.0})
    additive = fr.group_lasso(FORMULA, data, penalty=0.4)
    assert "g:h" not in additive.selected_terms
    assert additive.predict(new_rows).notna().all()
    fr.group_lasso(FORMULA, data, penalty=0.01).save(tmp_path / "model.json")
    model = fr.load(tmp_path / "model.json")
    assert "g:h" in model.selected_terms
    assert model.predict(new_rows).isna().tolist() == [True, False]
    assert model.predict(data).notna().all()


@pytest.mark.parametrize("formula", ["y ~ x", "I(0 * y) ~ g"])
def test_constant_predictor_or_response_selects_nothing(formula):
    model = fr.group_lasso(formula, simulate_dataset().assign(x=2.0))
    assert model.selected_terms == []
    assert "0 of 1 are selected" in str(model.summary())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ g + x - 1", "needs an intercept"),
        ("y ~ x + g:x", "lacks 'g'"),
        ("y ~ I(x^2)", "lacks 'x'"),
        ("y ~ x / g", "lacks 'g'"),
        ("y ~ 1", "no terms"),
    ],
)
def test_missing_intercept_or_margin_raises(formula, message):
    with pytest.raises(fr.FormulaError, match=message):
        fr.group_lasso(formula, simulate_dataset(), penalty=0.1)


def test_hierarchy_complete_adds_the_margins():
    data = simulate_dataset()
    completed = fr.group_lasso("y ~ x:g", data, penalty=0.1, hierarchy="complete")
    assert_allclose(completed.fitted, fr.group_lasso("y ~ x * g", data, penalty=0.1).fitted)


def test_bootstrap_selects_a_margin_at_least_as_often_as_its_interaction():
    model = fr.group_lasso("y ~ x * g + u", simulate_dataset(), penalty=0.1)
    frequency = model.bootstrap(30).selection_frequency
    assert frequency["x"] == 1
    assert frequency["g"] >= frequency["x:g"] > 0
