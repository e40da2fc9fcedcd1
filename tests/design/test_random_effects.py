"""Levels, codes and columns of the random-effects design, for every kind of source."""

import pickle

import dask.dataframe as dd
import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import formreg as fr
from formreg import limits
from formreg.data.metadata import FittedColumns
from formreg.data.sources import open_source
from formreg.design import records
from formreg.design.prediction_frame import build_prediction_frame, expand_to_chunk_rows
from formreg.design.random_effects import RandomDesign
from formreg.design.retained_rows import copy_retained_rows
from formreg.design.sample import build_sample
from formreg.design.spec import DesignSpec
from formreg.serialization import schema

CODES = np.array([2, 0, 1, 2, 0, 2])
LEVELS_BY_TYPE = {
    "integers": pd.Index([-3, 0, 8]),
    "sparse integers": pd.Index([5, 2**60, 2**60 + 1]),
    "unsigned integers": pd.Index([5, 2**63, 2**63 + 1], dtype="uint64"),
    "whole floats": pd.Index([2.0, 10.0, 308.0]),
    "fractions": pd.Index([0.1, 0.25, 3.0]),
    "text": pd.Index(["B", "a", "é"]),
    "objects": pd.Index(["007", "7", "x"], dtype=object),
    "categories": pd.CategoricalIndex(["z", "a", "m"], ["z", "unused", "a", "m"]),
    "integer categories": pd.CategoricalIndex([9, 1, 5], [9, 0, 1, 5]),
    "dates": pd.to_datetime(["2020-01-01 00:00", "2020-01-01 06:00", "2021-05-01 00:00"]),
    "zoned dates": pd.date_range("2020-03-28", periods=3, tz="Europe/Paris"),
    "durations": pd.to_timedelta([1, 2, 30], "h"),
}


class TrainedDesign:
    """The fixed and random designs of `formula` on `data`."""

    def __init__(self, formula, data):
        self.formula = fr.Formula(formula)
        self.sample = build_sample(self.formula, open_source(data, None), {})
        self.spec = DesignSpec.learn_from_sample(self.formula, self.sample)
        self.design = RandomDesign.learn_from_sample(self.formula, self.sample)

    def reload_records(self):
        """Replace both designs with copies decoded from JSON."""
        saved = records.serialize_design(self.spec, None)
        saved_random = records.serialize_random_design(self.design)
        fixed, random = msgspec.json.decode(
            msgspec.json.encode([saved, saved_random]),
            type=tuple[schema.Design, schema.RandomDesign],
        )
        self.spec = records.deserialize_design(fixed, self.formula, {})
        self.design = records.deserialize_random_design(random, self.formula, {})

    def collect_training_codes(self):
        """Return the codes of all used rows, of shape (grouping_count, row_count)."""
        design = self.design
        return self.sample.map_reduce(
            lambda frame: np.array([rows.codes for rows in design.evaluate_frame(frame)]),
            lambda first, second: np.hstack([first, second]),
        )

    def build_new_frame(self, data):
        """Return the prediction frame of `data`."""
        kinds = self.sample.metadata.column_kinds
        chunk = open_source(
            data, None, FittedColumns(self.spec.source_metadata.text_formats, kinds)
        )
        return build_prediction_frame(self.spec, kinds, chunk, self.design)

    def encode_new_rows(self, data):
        """Return the last grouping's code in each complete row of `data`."""
        return self.design.evaluate_frame(self.build_new_frame(data))[-1].codes.tolist()


@pytest.mark.parametrize("levels", LEVELS_BY_TYPE.values(), ids=LEVELS_BY_TYPE)
def test_grouping_of_any_type_has_sorted_levels_that_match_new_data(levels):
    data = pd.DataFrame({"g": levels.take(CODES)})
    trained = TrainedDesign("~ (1 | g)", data)
    for _ in range(2):
        assert trained.design.groupings[0].levels.tolist() == levels.tolist()
        assert_array_equal(trained.collect_training_codes(), [CODES])
        assert trained.encode_new_rows(data.iloc[[3, 2]]) == [2, 1]
        assert trained.encode_new_rows(data.iloc[:0]) == []
        trained.reload_records()


@pytest.mark.parametrize("levels", LEVELS_BY_TYPE.values(), ids=LEVELS_BY_TYPE)
def test_dask_and_retained_rows_give_codes_of_memory(levels):
    data = pd.DataFrame({"g": levels.take(CODES)})
    partitioned = TrainedDesign("~ (1 | g)", dd.from_pandas(data, npartitions=3))
    assert partitioned.design.groupings[0].levels.tolist() == levels.tolist()
    assert_array_equal(partitioned.collect_training_codes(), [CODES])

    trained = TrainedDesign("~ (1 | g)", data)
    chunk = trained.sample.source
    retained = copy_retained_rows(chunk, np.arange(len(data)), ["g"], True, chunk)
    state = (trained.sample.bind_source(retained, {}, None), trained.design.rebind({}))
    trained.sample, trained.design = pickle.loads(pickle.dumps(state))
    assert_array_equal(trained.collect_training_codes(), [CODES])


def test_boolean_grouping_has_only_observed_levels():
    trained = TrainedDesign("~ (1 | a) + (1 | b)", {"a": [True, False], "b": [True, True]})
    assert [grouping.levels.tolist() for grouping in trained.design.groupings] == [
        [False, True],
        [True],
    ]
    assert trained.encode_new_rows({"a": [True, True], "b": [False, True]}) == [-1, 0]


def test_columns_are_coded_as_fixed_effects(d):
    trained = TrainedDesign("y ~ (poly(x, 2) | h) + (1 | event) + (0 + g || h)", d)
    grouping, _ = trained.design.groupings
    expected = pd.concat([fr.model_matrix("poly(x, 2)", d), fr.model_matrix("0 + g", d)], axis=1)
    assert grouping.column_names == list(expected)
    assert grouping.block_sizes == (3,) + (1,) * d["g"].nunique()
    rows = trained.design.evaluate_frame(trained.sample.require_frame(""))[0]
    assert_allclose(rows.columns.T, expected)
    trained.reload_records()
    new_rows = trained.design.evaluate_frame(trained.build_new_frame(d.iloc[:2]))[0]
    assert_allclose(new_rows.columns.T, expected.iloc[:2])


def test_transform_in_grouping_keeps_its_state_after_loading():
    trained = TrainedDesign("~ (1 | I(x > mean(x)))", {"x": [1, 2, 3, 10]})
    trained.reload_records()
    assert trained.encode_new_rows({"x": [5, 6]}) == [1, 1]


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc"), st.booleans()), min_size=1))
def test_interaction_levels_are_sorted_observed_combinations(rows):
    trained = TrainedDesign("~ (1 | a:b:c)", pd.DataFrame(rows, columns=list("abc")))
    expected = sorted(set(rows))
    assert trained.design.groupings[0].levels.tolist() == [f"{a}:{b}:{c}" for a, b, c in expected]
    assert_array_equal(trained.collect_training_codes(), [list(map(expected.index, rows))])


def test_unseen_combination_has_negative_code_and_missing_label_is_incomplete():
    trained = TrainedDesign("~ (1 | a/b)", {"a": [1, 1, 2], "b": ["x:y", "z", "z"]})
    trained.reload_records()
    frame = trained.build_new_frame({"a": [2, 2, None, 3, 1], "b": ["z", "x:y", "z", "z", "x:y"]})
    codes = np.array([rows.codes for rows in trained.design.evaluate_frame(frame)])
    expected = [[1, 1, np.nan, -1, 0], [2, -1, np.nan, -1, 0]]
    assert_array_equal(expand_to_chunk_rows(frame, codes), expected)
    assert trained.design.groupings[1].group_levels.list_unseen_labels(frame) == ["2:x:y", "3:z"]
    assert trained.encode_new_rows({"a": [None], "b": [None]}) == []


def test_file_has_same_levels_and_codes_however_it_is_read(tmp_path, read_mode):
    rng = np.random.default_rng(0)
    labels = np.array(["007", "7", *map(str, range(8, 300))])
    codes = np.sort(rng.integers(len(labels), size=3000))[::-1]
    data = pd.DataFrame({"g": labels[codes], "k": codes % 5, "t": "s" + labels[codes]})
    data.to_csv(tmp_path / "groups.csv", index=False)
    trained = TrainedDesign("~ (1 | g) + (1 | k:t)", tmp_path / "groups.csv")
    expected = TrainedDesign("~ (1 | k:t)", data)
    assert trained.design.groupings[0].levels.tolist() == labels.tolist()
    assert trained.design.groupings[1].levels.equals(expected.design.groupings[0].levels)
    assert_array_equal(
        trained.collect_training_codes(), [codes, *expected.collect_training_codes()]
    )


@pytest.mark.parametrize("new_kind", ["int", "float", "str", "category", "csv", "csv with word"])
@pytest.mark.parametrize("fitted_kind", ["int", "float", "str", "category", "csv"])
def test_numeric_labels_match_across_sources(tmp_path, fitted_kind, new_kind):
    def create_data(labels, kind, file_name):
        if not kind.startswith("csv"):
            return pd.DataFrame({"g": labels}).astype(kind)
        text = "\n".join(map(str, ["g", *labels]))
        (tmp_path / file_name).write_text(text.replace("999", "new") if "word" in kind else text)
        return tmp_path / file_name

    trained = TrainedDesign("~ (1 | g)", create_data([309, 308, 310], fitted_kind, "old.csv"))
    trained.reload_records()
    assert trained.encode_new_rows(create_data([310, 999, 308], new_kind, "new.csv")) == [2, -1, 0]


def test_text_labels_match_up_to_spaces_but_not_leading_zeros():
    trained = TrainedDesign("~ (1 | g)", {"g": ["007", "7", "a"]})
    assert trained.encode_new_rows({"g": ["7", "007", " a", "07"]}) == [1, 0, 2, -1]
    with pytest.raises(fr.DataError, match="matches the levels"):
        trained.encode_new_rows({"g": [7]})


def test_levels_come_only_from_used_rows():
    data = {"y": [1, None, 3, 4, 5], "x": [1, 2, None, 4, 5], "g": ["a", "b", "c", None, "e"]}
    trained = TrainedDesign("y ~ (x | g)", data)
    assert trained.design.groupings[0].levels.tolist() == ["a", "e"]
    assert trained.sample.metadata.row_counts.missing_by_variable == {"y": 1, "x": 1, "g": 1}


def test_row_subset_and_reduced_formula_have_their_own_levels():
    trained = TrainedDesign("~ g + (x | g)", {"g": [5, 6, 7, 5], "x": [1, 2, 3, 4]})
    subset = trained.sample.select_rows(np.array([2, 3]))
    design = RandomDesign.learn_from_sample(fr.Formula("~ (1 | g)"), subset)
    assert design.evaluate_frame(subset.require_frame(""))[0].codes.tolist() == [1, 0]
    full_frame = trained.sample.require_frame("")
    assert design.evaluate_frame(full_frame)[0].codes.tolist() == [0, -1, 1, 0]
    assert_array_equal(trained.collect_training_codes(), [[0, 1, 2, 0]])
    assert trained.spec.column_names == ["Intercept", "g"]


def test_grouping_is_outside_column_limit():
    labels = [f"id{index}" for index in range(limits.MAX_COLUMNS + 1)]
    trained = TrainedDesign("~ (1 | g)", {"g": labels, "x": 1.0})
    sample = trained.sample.include_variables(fr.Formula("~ x").variables)
    design = RandomDesign.learn_from_sample(trained.formula, sample)
    assert design.groupings[0].level_count == len(labels)


@pytest.mark.parametrize(
    ("grouping", "values", "message"),
    [
        ("g", [1.0, 2.0, np.inf], "infinite"),
        ("g", [1.0, 2.0, 1e17], "Store identifiers as text"),
        ("poly(g, 2)", [1.0, 2.0, 3.0], "matrix"),
    ],
)
def test_invalid_grouping_raises_data_error(grouping, values, message):
    with pytest.raises(fr.DataError, match=message):
        TrainedDesign(f"~ (1 | {grouping})", {"g": values})
