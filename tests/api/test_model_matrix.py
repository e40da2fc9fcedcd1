"""The design matrix of a fitted model."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

import formreg as fr
from tests.contract.examples import parametrize_examples


@parametrize_examples()
def test_design_of_some_rows_equals_rows_of_training_design(example):
    data, model = example.simulate_data(), example.fit_model()
    pd.testing.assert_frame_equal(model.model_matrix(data.tail(2)), model.model_matrix().tail(2))


def test_loaded_design_omits_offset_and_keeps_incomplete_rows(d, tmp_path):
    model = fr.lm("y ~ ns(x, 3) * g + offset(w)", d)
    model.save(tmp_path / "model.json")
    rows = d.loc[:2, ["x", "g"]].assign(x=[d.x[0], np.nan, d.x[2]])
    design = fr.load(tmp_path / "model.json").model_matrix(rows)
    assert_allclose(design @ model.coef, model.predict(rows.assign(w=0)))
    assert design.loc[1].isna().all()
