import pytest

import formreg as fr
from formreg.errors import check_count, emit_warning


def test_warning_is_attributed_to_caller_outside_package():
    with pytest.warns(fr.FormregWarning, match="example") as warnings:
        emit_warning("example")
    assert warnings[0].filename == __file__


@pytest.mark.parametrize("value", [1, 2.0, True, "2", None])
def test_check_count_rejects_non_integers_and_values_below_minimum(value):
    with pytest.raises(fr.OptionError, match="folds must be an integer >= 2"):
        check_count("folds", value, minimum=2)
