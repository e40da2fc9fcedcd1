"""The tests of whether a string is a number."""

import pytest

from formreg.data.text.numbers import is_localized_number, is_plain_number, parse_number


@pytest.mark.parametrize(
    ("text", "expected"),
    [("007", 7), ("-2.00", -2), (f"{2**60 + 1}.0", 2**60 + 1), (".5", 0.5), ("1e3", 1000.0)],
)
def test_parse_number_keeps_integers_exact(text, expected):
    assert parse_number(text) == expected
    assert type(parse_number(text)) is type(expected)


@pytest.mark.parametrize("text", ["", "1_2", "0x10", "nan", "inf", " 1", "１", "1,5"])
def test_plain_number_excludes_python_and_localized_syntax(text):
    assert not is_plain_number(text)
    assert parse_number(text) is None


@pytest.mark.parametrize(
    ("text", "expected"), [("1.234,5", True), ("−1 234", True), ("10 mg", False), (",", False)]
)
def test_localized_number_allows_digit_separators_but_no_units(text, expected):
    assert is_localized_number(text) is expected
