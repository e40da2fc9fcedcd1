"""Each finding of check() names calls, and those calls run on the model that was checked."""

import re

import numpy as np
import pytest

import formreg as fr
from tests.datasets import simulate_dataset

# The suggested fits may warn, as a median regression of simulated data does of ties.
pytestmark = pytest.mark.filterwarnings("ignore::formreg.FormregWarning")

# A call to a fitting function or to a method of the model, with its arguments.
CALL_PATTERN = re.compile(
    r'\b(?:fr\.\w+|update|boxcox|bootstrap|step|influence)\((?:"[^"]*"|[^()"])*\)(?:\.boxcox\(\))?'
)
# A value for each argument that a finding leaves to the user.
USER_ARGUMENTS = {"variance_by": "'g'", "cluster": "'h'", "subset": "'u < 2'"}


def simulate_violations():
    """Simulate positive responses and counts that violate every assumption that is checked."""
    data = simulate_dataset(200, level_count=8)
    rng = np.random.default_rng(1)
    data["z"] = data.x + 0.1 * data.z
    errors = np.convolve(rng.normal(size=205), np.ones(6) / 6, "valid") * (1 + (data.g == "b"))
    data["y"] = np.exp(0.7 * data.x + errors)
    data["count"] = rng.poisson(10 * data.y + 5 * data.x**2)
    data["failures"] = rng.poisson(20, len(data))
    data.loc[data.x.idxmax(), ["y", "count"]] = 40, 900
    return data


def run_suggested_calls(model, findings, data):
    """Evaluate every call that `findings` name, and return the calls as they were written."""
    calls = {call for finding in findings for call in CALL_PATTERN.findall(finding)}
    namespace = {"fr": fr, "model": model, "formula": str(model.formula), "data": data}
    for call in calls:
        code = re.sub(r"(\w+)=\.\.\.", lambda match: f"{match[1]}={USER_ARGUMENTS[match[1]]}", call)
        code = code.replace("(...", "(formula, data").replace('", ...', '", data')
        code = code.replace("bootstrap()", "bootstrap(50)").replace("+ ...", "+ u")
        assert eval(code if code.startswith("fr.") else f"model.{code}", namespace) is not None
    return calls


def test_linear_model_findings_name_their_remedies():
    data = simulate_violations().sort_values("x")
    model = fr.lm("y ~ x + z + g", data)
    findings = model.check()["finding"]
    expected_calls = {
        "breusch_pagan": ['update(vcov="HC3")', 'fr.gls(..., variance_by="g")', "boxcox()"],
        "durbin_watson": ['update(vcov="HAC")', 'fr.gls(..., correlation="ar1")'],
        "breusch_godfrey": ['update(vcov="HAC")', 'fr.gls(..., correlation="ar1")'],
        "shapiro_wilk": ["bootstrap()", "boxcox()"],
        "reset": ["poly()", "boxcox()"],
        "outlier": ["fr.rlm(...)", "fr.rq(...)"],
        "collinearity": ["step()", "fr.ridge(...)"],
        "leverage": ["update(subset=...)", "influence()"],
    }
    assert list(findings.index) == list(expected_calls)
    for name, calls in expected_calls.items():
        assert all(call in findings[name] for call in calls), findings[name]
    run_suggested_calls(model, findings, data)


@pytest.mark.parametrize(
    ("formula", "options", "expected_call"),
    [
        ("count ~ x + z", {"family": "poisson"}, 'update(family="negative_binomial")'),
        ("count ~ x + z", {"family": "negative_binomial", "theta": 50}, "update(theta=None)"),
        ("cbind(count, failures) ~ z", {"family": "binomial"}, 'update(family="quasibinomial")'),
        ("y ~ x + z", {"family": "gamma", "link": "log"}, 'fr.ridge(..., family="gamma")'),
    ],
)
def test_glm_findings_name_calls_that_run(formula, options, expected_call, monkeypatch):
    link = "probit" if options["family"] == "binomial" else "log"
    monkeypatch.setitem(USER_ARGUMENTS, "link", repr(link))
    data = simulate_violations()
    model = fr.glm(formula, data, **options)
    assert expected_call in run_suggested_calls(model, model.check()["finding"], data)


@pytest.mark.parametrize(
    "formula", ["I(y - 2) ~ x + z", "y ~ 0 + x", "y ~ x + offset(z)", "y ~ x + z | h"]
)
def test_findings_omit_calls_that_would_refuse_the_model(formula):
    data = simulate_violations()
    model = fr.lm(formula, data)
    calls = run_suggested_calls(model, model.check()["finding"], data)
    assert "bootstrap()" in calls
    assert "boxcox()" not in calls


def test_findings_suggest_a_cluster_covariance_in_place_of_hc3():
    data = simulate_violations().sort_values("x")
    model = fr.lm("y ~ x + z", data, vcov="HC3")
    calls = run_suggested_calls(model, model.check()["finding"], data)
    assert 'update(cluster=..., vcov="HC1")' in calls


def test_findings_for_several_responses_name_calls_for_one_response():
    data = simulate_violations().sort_values("x")
    model = fr.lm("cbind(y, a = sqrt(count + 1)) ~ x + z + g", data)
    table = model.check()
    assert run_suggested_calls(model, table["finding"], data) >= {
        'fr.rlm("y ~ x + z + g", ...)',
        'fr.gls("y ~ x + z + g", ..., variance_by="g")',
        'update("sqrt(count + 1) ~ .").boxcox()',
    }
    assert "Signif. codes" not in str(table)


@pytest.mark.parametrize("absorbed", ["", " | h"])
def test_instrument_findings_name_calls_that_run(absorbed):
    data = simulate_dataset(200, level_count=8)
    errors = np.random.default_rng(1).normal(size=(2, len(data)))
    data["p"] = 0.15 * data.z + errors[0]
    data["y"] = data.p + 3 * data.u + errors[1]
    model = fr.lm(f"y ~ x + offset(w){absorbed} | p ~ z + u", data)
    assert run_suggested_calls(model, model.check()["finding"], data) == {
        f'fr.lm("y ~ x + z + u + offset(w){absorbed}", ...)',
        f'fr.lm("y ~ x + p + offset(w){absorbed}", ...)',
        'update(". ~ . + ...")',
    }


@pytest.mark.parametrize(
    ("formula", "expected_call"),
    [("level ~ x", "fr.multinom(...)"), ("level ~ x + offset(z)", 'fr.multinom("level ~ x", ...)')],
)
def test_proportional_odds_finding_names_calls_that_run(formula, expected_call, monkeypatch):
    monkeypatch.setitem(USER_ARGUMENTS, "link", "'cloglog'")
    data = simulate_dataset(400, level_count=8)
    errors = np.random.default_rng(1).normal(size=len(data))
    data["level"] = np.digitize(errors * np.exp(0.5 * data.x), [-0.6, 0.6])
    model = fr.polr(formula, data)
    calls = run_suggested_calls(model, model.check()["finding"], data)
    assert calls == {"update(link=...)", expected_call}
