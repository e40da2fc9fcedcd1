"""Every model has a bootstrap, whose methods work or raise OptionError."""

import pickle

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import formreg as fr
from formreg.api.regression import RegressionModel
from formreg.estimators.resampling import BOOTSTRAP_METHODS
from formreg.resampling.cases import RowResampler
from formreg.resampling.procedure import FittingProcedure
from tests.contract.examples import parametrize_examples

pytestmark = pytest.mark.filterwarnings("ignore:.*bootstrap replicates failed")


@parametrize_examples()
def test_bootstrap_depends_only_on_the_seed(example):
    model = example.fit_model()
    bootstrap = model.bootstrap(4, seed=1)
    replicates = bootstrap.replicates
    assert len(replicates) + bootstrap.failure_count == 4
    assert np.isfinite(bootstrap.se).all()
    shorter = pickle.loads(pickle.dumps(model)).bootstrap(3, seed=1).replicates
    assert_frame_equal(shorter, replicates.loc[:2], rtol=example.rtol)
    assert not model.bootstrap(3, seed=2).replicates.equals(shorter)
    assert "Std. Error" in str(pickle.loads(pickle.dumps(bootstrap)))
    if hasattr(model, "coef"):
        assert_allclose(bootstrap.estimates[model.coef.index], model.coef)


@parametrize_examples()
def test_method_works_or_raises_option_error(example):
    model = example.fit_model()
    for method in BOOTSTRAP_METHODS:
        try:
            bootstrap = model.bootstrap(3, method=method)
        except fr.OptionError as error:
            assert method in str(error) and model._result.estimator_name in str(error)
        else:
            assert bootstrap.method == method and bootstrap.se.max() > 0


@parametrize_examples(RegressionModel, with_searches=False)
def test_bootstrap_se_is_of_the_order_of_the_model_se(example):
    model = example.fit_model()
    ratios = model.bootstrap(10).se / model.se
    assert 0.4 < ratios.median() < 4


@parametrize_examples()
def test_replicate_of_the_original_rows_reproduces_the_estimates(example):
    model = example.fit_model()
    procedure = FittingProcedure(model._specification.estimator, model._result, model._selection)
    frame = RowResampler(procedure.frame).build_frame(np.arange(procedure.frame.row_count))
    actual, expected = procedure.fit_frame(frame), procedure.original_estimates
    assert_allclose(actual.values, expected.values, rtol=100 * example.rtol, atol=1e-10)
    assert actual.is_selected.tolist() == expected.is_selected.tolist()


@parametrize_examples()
def test_bootstrap_plots_its_first_coefficient(example):
    bootstrap = example.fit_model().bootstrap(2)
    figure = bootstrap.plot(bootstrap.se.index[:1], ax=pyplot.Figure().subplots())
    assert figure.axes[0].patches


@parametrize_examples()
def test_loaded_model_needs_its_data(example, tmp_path):
    data = example.simulate_data()
    model = example.fit_model(data)
    model.save(tmp_path / "model.json")
    with pytest.raises(fr.DataError, match=r"bootstrap needs the rows.*data="):
        fr.load(tmp_path / "model.json").bootstrap(2)
    actual = fr.load(tmp_path / "model.json", data=data).bootstrap(2).replicates
    assert_frame_equal(actual, model.bootstrap(2).replicates, rtol=100 * example.rtol)
