"""Write saved models, and the values that the installed formreg computes for them.

    python tests/saved/generate.py OUTPUT_DIRECTORY CASE_GROUP...

Each case gives NAME.json and NAME.expected.json. An existing file is never overwritten.

| Directory  | Written by             | Case groups |
|------------|------------------------|-------------|
| 1/b1e7788  | commit b1e7788         | base        |
| 2/features | format version 2       | extended    |
| 2/robust   | format version 2       | robust      |
| 2/mixed    | format version 2       | mixed       |
| 2/panel    | format version 2       | panel       |
| 2/remedies | format version 2       | remedies    |
"""

import argparse
import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import formreg as fr

DATA_PATH = Path(__file__).with_name("data.csv")
ROW_COUNT = 60
PREDICTION_ROW_COUNT = 6
ATTRIBUTE_NAMES = (
    *("coef", "se", "nobs", "rank", "df_resid", "deviance", "null_deviance", "dispersion"),
    *("loglik", "aic", "bic", "sigma", "r2", "adj_r2", "theta", "penalty", "components"),
    *("explained", "k", "vcov", "icc", "r2_marginal", "r2_conditional", "is_singular"),
    *("within_r2", "rho", "objective", "thresholds"),
)
ROW_INDEX = np.arange(ROW_COUNT)
FOLD_LABELS = ROW_INDEX % 3
WEIGHTS = 1.0 + ROW_INDEX % 4
PENALTIES = [1, 0.1, 0.01]


def simulate_data() -> pd.DataFrame:
    generator = np.random.default_rng(16)
    x, z, u, noise = generator.normal(size=(4, ROW_COUNT))
    group_index = generator.permutation(ROW_INDEX % 3)
    mean, probability = np.exp(0.8 + 0.4 * x), 1 / (1 + np.exp(-x))
    dose = ROW_INDEX % 5
    columns = {
        "y": 1 + 2 * x - z + group_index + noise,
        "x": x,
        "z": z,
        "u": u,
        "w": generator.uniform(0.5, 2, ROW_COUNT),
        "g": np.array(["a", "b", "c"])[group_index],
        "firm": generator.integers(8, size=ROW_COUNT),
        "year": generator.integers(5, size=ROW_COUNT),
        "positive": 1 + generator.gamma(8, mean / 8),
        "count": generator.negative_binomial(2, 2 / (2 + 2 * mean)),
        "answer": np.where(generator.random(ROW_COUNT) < probability, "yes", "no"),
        "successes": generator.binomial(10, probability),
        "incomplete": np.where(ROW_INDEX % 11 == 10, np.nan, generator.normal(size=ROW_COUNT)),
        "hours": generator.integers(2000, size=ROW_COUNT),
        "dose": dose,
        "dose_count": generator.poisson(1.5 * dose**2),
    }
    return pd.DataFrame(columns).round(3)


def read_data() -> pd.DataFrame:
    """Return the frozen data, with the columns whose types CSV does not represent."""
    data = pd.read_csv(DATA_PATH)
    timestamps = pd.Timestamp("2024-03-01") + pd.to_timedelta(data.hours, unit="h")
    return data.assign(
        naive_time=timestamps,
        zoned_time=timestamps.dt.tz_localize("UTC").dt.tz_convert("America/New_York"),
        grade=pd.Categorical(data.g, ["c", "unused", "a", "b"]),
        is_large=data.u > 0,
        größe=data.g.map({"a": "klein", "b": "groß", "c": "大"}),
    )


def write_stata_file(data: pd.DataFrame, directory: Path) -> Path:
    path = directory / "labeled.dta"
    data[["y", "x", "dose"]].to_stata(
        path,
        write_index=False,
        variable_labels={"y": "Yield", "x": "Rainfall"},
        value_labels={"dose": {0: "none"}},
    )
    return path


def write_formatted_csv(data: pd.DataFrame, directory: Path) -> Path:
    path = directory / "formatted.csv"
    table = data[["y", "x"]].assign(day=data.naive_time.dt.strftime("%d/%m/%Y"))
    table.to_csv(path, sep=";", decimal=",", index=False)
    return path


def add_subjects(data: pd.DataFrame, directory: Path) -> pd.DataFrame:
    """Return `data` with 12 subjects, each with every dose, and with their random effects in y."""
    codes = ROW_INDEX // 5
    return data.assign(
        subject=[f"{code:03}" for code in codes],
        arm=np.where(codes < 6, "control", "treated"),
        y=data.y + 2 * np.sin(codes) + np.cos(2 * codes) * data.x,
    )


def compute_hinge(values, knot):
    return (values - knot).clip(lower=0)


@dataclass(frozen=True)
class Case:
    """A model. `load_options` are passed both to the fit and to `load(data=)`."""

    function_name: str
    formula: str
    options: dict[str, Any] = field(default_factory=dict)
    load_options: dict[str, Any] = field(default_factory=dict)
    select_model: Callable[[Any], Any] = lambda model: model
    create_source: Callable[[pd.DataFrame, Path], Any] = lambda data, directory: data

    def fit_model(self, source: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=fr.FormregWarning):
            function = getattr(fr, self.function_name)
            model = function(self.formula, source, **self.load_options | self.options)
            return self.select_model(model)


BASE_CASES = {
    "elastic_net": Case(
        "elastic_net",
        "y ~ x * g + z",
        {"l1_ratio": 0.3, "penalty": "1se", "penalties": PENALTIES, "folds": 4, "seed": 7},
    ),
    "ridge": Case("ridge", "y ~ x + g", {"penalty": 2, "standardize": False, "weights": "w"}),
    "binomial_lasso": Case(
        "lasso", "answer ~ x + z", {"family": "binomial", "penalties": PENALTIES, "folds": "year"}
    ),
    "array_folds": Case("lasso", "y ~ x + z", {"penalties": PENALTIES, "folds": FOLD_LABELS}),
    "pcr_fixed": Case("pcr", "y ~ x + z + u + offset(w)", {"components": 2}),
    "pcr_loo": Case("pcr", "y ~ x + z + u", {"folds": "loo"}),
    "knn_weighted": Case("knn", "y ~ x + z", {"k": 3, "weights": "w", "standardize": False}),
    "gaussian": Case("glm", "y ~ x + g"),
    "gaussian_log": Case("glm", "positive ~ x", {"family": "gaussian", "link": "log"}),
    "binomial_factor": Case("glm", "answer ~ x", {"family": "binomial", "link": "probit"}),
    "binomial_counts": Case("glm", "cbind(successes, 10 - successes) ~ x", {"family": "binomial"}),
    "quasibinomial": Case(
        "glm", "cbind(successes, 10 - successes) ~ x", {"family": "quasibinomial"}
    ),
    "poisson_offset": Case("glm", "count ~ x + offset(log(w))", {"family": "poisson"}),
    "quasipoisson": Case("glm", "count ~ x + g", {"family": "quasipoisson"}),
    "gamma": Case("glm", "positive ~ x", {"family": "gamma", "weights": "w"}),
    "inverse_gaussian": Case("glm", "positive ~ z", {"family": "inverse_gaussian"}),
    "negative_binomial": Case("glm", "count ~ x", {"family": "negative_binomial"}),
    "separation": Case("glm", "dose_count > 0 ~ I(dose > 0) + x", {"family": "binomial"}),
    **{kind.lower(): Case("lm", "y ~ x + z", {"vcov": kind}) for kind in ("HC0", "HC2", "HC3")},
    "hac": Case("lm", "y ~ x + z", {"vcov": "HAC", "lags": 2}),
    "poisson_hac": Case("glm", "count ~ x", {"family": "poisson", "vcov": "HAC"}),
    "one_way_cluster": Case("glm", "count ~ x", {"family": "poisson", "cluster": "firm"}),
    "two_way_cluster": Case("lm", "y ~ z", {"cluster": ["firm", "dose"]}),
    "indefinite_meat": Case("lm", "y ~ x", {"cluster": ["firm", "year"]}),
    "array_options": Case(
        "lm",
        "y ~ x",
        load_options={"weights": WEIGHTS, "subset": ROW_INDEX < 50, "cluster": ROW_INDEX // 5},
    ),
    "dropped_rows": Case(
        "lm", "y ~ incomplete + offset(2 * x)", {"weights": "dose / mean(dose)", "subset": "u < 1"}
    ),
    "env": Case(
        "lm",
        "y ~ hinge(x, knot) + I(g == level) + cut(z, breaks, right=is_closed)",
        load_options={
            "env": {
                "hinge": compute_hinge,
                "knot": 0.25,
                "level": "b",
                "breaks": [-np.inf, 0, np.inf],
                "is_closed": False,
            }
        },
    ),
    "contrast_matrix": Case(
        "lm", "y ~ C(g, coding) + x", {"env": {"coding": np.array([[-1, 1], [0, -2], [1, 1]])}}
    ),
    "contrast_kinds": Case(
        "lm", "y ~ C(g, contr.helmert) + ordered(year) + C(dose, contr.sdif) + is_large"
    ),
    "contrast_arguments": Case(
        "lm", "y ~ relevel(größe, ref='klein') + C(dose, contr.poly(scores=c(1, 2, 4, 8, 9)))"
    ),
    "splines": Case("lm", "y ~ bs(x, df=4) + ns(z, knots=c(0))"),
    "learned_transforms": Case(
        "lm", "scale(y) ~ poly(x, z, degree=2) + scale(u) + cut(w, 2) + I(hours > median(hours))"
    ),
    "zoned_dates": Case("lm", "y ~ zoned_time + I(zoned_time > '2024-04-01')"),
    "naive_dates": Case("lm", "y ~ naive_time + x"),
    "aliased_columns": Case("lm", "y ~ x + I(2 * x) + z", {"vcov": "HC1"}),
    "nested_no_intercept": Case("lm", "y ~ 0 + grade / x"),
    "completed_hierarchy": Case("lm", "y ~ I(x^2)", {"hierarchy": "complete", "missing": "raise"}),
    "stepwise_scope": Case(
        "lm",
        "y ~ u",
        select_model=lambda model: model.step(scope="~ u + x * z + incomplete", keep="u"),
    ),
    "stepwise_array_folds": Case(
        "lm",
        "y ~ x + z + u",
        select_model=lambda model: model.step(criterion="cv", folds=FOLD_LABELS),
    ),
    "glm_stepwise": Case(
        "glm",
        "count ~ x + z + u",
        {"family": "poisson"},
        select_model=lambda model: model.step(criterion="p", enter=0.01, stay=0.02),
    ),
    "chained_searches": Case(
        "lm",
        "y ~ x + z + u + g",
        select_model=lambda model: model.step().best_subsets(3, "x", time_limit=60).best(size=2),
    ),
}

# Features that commit b1e7788 cannot store.
EXTENDED_CASES = {
    "level_codes": Case("lm", "y ~ as.numeric(grade) + x"),
    "contrast_labels": Case(
        "lm",
        "y ~ C(g, coding)",
        {"env": {"coding": pd.DataFrame({"ca": [1, -1, 0], "cb": [1, 0, -1]}, ["c", "a", "b"])}},
    ),
    "variable_labels": Case("lm", "y ~ x + dose", create_source=write_stata_file),
    "text_formats": Case("lm", "y ~ x + day", create_source=write_formatted_csv),
    "repaired_meat": Case("lm", "y ~ g * x", {"cluster": ["firm", "year"]}),
    "boundary_fit": Case("glm", "dose_count ~ dose", {"family": "poisson", "link": "identity"}),
    "fixed_theta": Case("glm", "count ~ x", {"family": "negative_binomial", "theta": 2}),
    "default_folds": Case("ridge", "y ~ x + z", {"penalties": PENALTIES}),
    **{
        name: BASE_CASES[name]
        for name in (
            *("array_folds", "stepwise_array_folds", "chained_searches", "separation", "env"),
            *("pcr_loo", "knn_weighted", "binomial_lasso", "learned_transforms"),
        )
    },
}
ROBUST_CASES = {
    "huber": Case("rlm", "y ~ x * g + offset(z)", {"weights": "w"}),
    "bisquare_stepwise": Case(
        "rlm",
        "y ~ x + z + u",
        {"psi": "bisquare"},
        select_model=lambda model: model.step(criterion="p"),
    ),
}
MIXED_CASES = {
    "lmer_satterthwaite": Case(
        "lmer",
        "y ~ x + g + z + offset(u) + (scale(x) | subject) + (1 | year)",
        {"weights": "w"},
        create_source=add_subjects,
    ),
    "lmer_kenward_roger": Case(
        "lmer",
        "y ~ x + g + z + (x || subject)",
        {"df": "kenward_roger"},
        create_source=add_subjects,
    ),
    "lmer_nested_stepwise": Case(
        "lmer",
        "y ~ x + z + u + (1 | subject/g)",
        {"reml": False, "df": "asymptotic"},
        select_model=lambda model: model.step(),
        create_source=add_subjects,
    ),
    "glmer_quadrature": Case(
        "glmer",
        "cbind(successes, 10 - successes) ~ z + (1 | firm)",
        {"family": "binomial", "quadrature_points": 7},
    ),
    "glmer_negative_binomial": Case(
        "glmer", "count ~ z + (1 | firm)", {"family": "negative_binomial"}
    ),
    "glmer_infinite_theta": Case(
        "glmer", "dose_count ~ x + (1 | dose)", {"family": "negative_binomial"}
    ),
    "aov_repeated_measures": Case(
        "aov", "y ~ arm * C(dose) + Error(subject/dose)", create_source=add_subjects
    ),
}
PANEL_CASES = {
    "absorbed": Case("lm", "y ~ x + g | firm + year", {"weights": "w"}),
    "absorbed_clustered": Case("lm", "y ~ x * z | firm + year:g", {"cluster": "firm"}),
    "absorbed_poisson": Case("glm", "count ~ x | firm + year", {"family": "poisson"}),
    "instruments": Case("lm", "y ~ g | I(x + z) ~ x + u", {"vcov": "HC1"}),
    "absorbed_instruments": Case("lm", "y ~ g | firm | I(x + z) ~ x + u", {"cluster": "firm"}),
    "shifts": Case("lm", "y ~ lag(x, by=firm) + diff(z, 2, by=firm)"),
}
REMEDY_CASES = {
    "gls_ar1": Case("gls", "y ~ x + g", {"correlation": "ar1", "group": "firm"}),
    "gls_exchangeable": Case(
        "gls",
        "y ~ x + z",
        {"correlation": "exchangeable", "group": "firm", "variance_by": "g", "reml": False},
    ),
    "rq": Case("rq", "y ~ x + z", {"quantile": 0.7, "weights": "w"}),
    "polr": Case("polr", "dose ~ x + g", {"link": "probit"}),
    "multinom": Case("multinom", "g ~ x + z"),
    "multivariate": Case("lm", "cbind(y, log(positive)) ~ x + g"),
    "group_lasso": Case("group_lasso", "y ~ x * g + z + u", {"penalties": PENALTIES, "folds": 3}),
}
CASE_GROUPS = {
    "base": BASE_CASES,
    "extended": EXTENDED_CASES,
    "robust": ROBUST_CASES,
    "mixed": MIXED_CASES,
    "panel": PANEL_CASES,
    "remedies": REMEDY_CASES,
}


def compute_values(model: Any, source: Any) -> dict[str, Any]:
    """Return the numeric results that do not require the training rows, by name."""
    values = {name: getattr(model, name) for name in ATTRIBUTE_NAMES if hasattr(model, name)}
    with warnings.catch_warnings(action="ignore", category=fr.FormregWarning):
        values["predictions"] = model.predict(source)[:PREDICTION_ROW_COUNT]
        # The intervals of a model with absorbed effects need its rows.
        if "se" in values and not model.formula.absorbed_terms:
            options = {"random_effects": False} if model.formula.random_terms else {}
            intervals = model.predict(source, "confidence", **options)
            values["intervals"] = intervals[:PREDICTION_ROW_COUNT]
    for label, modes in getattr(model, "random_effects", {}).items():
        values[f"random_effects {label}"] = modes
        values[f"random_cov {label}"] = model.random_cov[label]
    for label, effects in getattr(model, "fixed_effects", {}).items():
        values[f"fixed_effects {label}"] = effects
    if getattr(model, "cv", None) is not None:
        values["cv"] = model.cv.to_frame().select_dtypes("number")
    if "se" in values and hasattr(model, "path"):
        values["search_path"] = model.path.to_frame().select_dtypes("number")
    return {name: np.asarray(value, dtype=float).tolist() for name, value in values.items()}


def list_coefficient_names(model: Any) -> list[Any] | None:
    """Return the index of `coef` as JSON holds it, or None if the model has no coefficients."""
    return json.loads(json.dumps(list(model.coef.index))) if hasattr(model, "coef") else None


def write_case(name: str, case: Case, output_directory: Path) -> None:
    model_path = output_directory / f"{name}.json"
    if model_path.exists():
        return
    with TemporaryDirectory() as directory:
        source = case.create_source(read_data(), Path(directory))
        model = case.fit_model(source)
        expected = {
            "values": compute_values(model, source),
            "coefficient_names": list_coefficient_names(model),
            "residuals": np.asarray(model.residuals)[:PREDICTION_ROW_COUNT].tolist(),
            "summary": str(model.summary()),
        }
        model.save(model_path)
    model_path.with_suffix(".expected.json").write_text(json.dumps(expected) + "\n", "ascii")


def write_files() -> None:
    parser = argparse.ArgumentParser(description="Write saved models and their expected values.")
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("case_groups", nargs="+", choices=CASE_GROUPS)
    arguments = parser.parse_args()
    if not DATA_PATH.exists():
        simulate_data().to_csv(DATA_PATH, index=False)
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for group in arguments.case_groups:
        for name, case in CASE_GROUPS[group].items():
            write_case(name, case, arguments.output_directory)


if __name__ == "__main__":
    write_files()
