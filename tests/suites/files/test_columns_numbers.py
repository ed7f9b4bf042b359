import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from suites.files.columns import parse_number
from tests.support.case_files import (
    capture_problem,
    load_cases,
    summarize_problems,
)


def write_latency_csv(write_file, latencies, cost="", separator=","):
    rows = [("input", "latency_ms", "cost_usd"), *(("Hi", latency, cost) for latency in latencies)]
    return write_file(
        "cases.csv", "\n".join(separator.join(f'"{cell}"' for cell in row) for row in rows)
    )


@pytest.mark.parametrize(
    ("cells", "cost", "values"),
    [
        (["0,125", "1234,567", "1.234,5", "1,5E+3"], "", [0.125, 1234.567, 1234.5, 1500]),
        (["1,234.5", "1,234,567", "1.234.567"], "", [1234.5, 1234567, 1234567]),
        (["1\u202f234,5", "1'234.5", "１２", "120 ms"], "", [1234.5, 1234.5, 12, 120]),
        (["1,234", "1.234", "0.5"], "", [1234, 1.234, 0.5]),
        (["1,234", "1.234", "0,5"], "", [1.234, 1234, 0.5]),
        (["1,234"], "$0.02", [1234]),
        (["1.234"], "0,02 USD", [1234]),
        (["812.345"], "", [812.345]),
        (["N/A", "#N/A", "NaN", "null", "-", "0"], "", [None] * 5 + [0]),
    ],
)  # fmt: skip
def test_localized_numbers_are_parsed(write_file, cells, cost, values):
    assert [
        case.get("latency_ms") for case in load_cases(write_latency_csv(write_file, cells, cost))
    ] == values


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["1,234", "950"], ","), (["1.234"], ";"), (["1,234", "1.5", "2,5"], ",")],
)
def test_ambiguous_number_is_rejected(write_file, cells, separator):
    problem = capture_problem(load_cases, write_latency_csv(write_file, cells, separator=separator))

    assert summarize_problems([problem]) == [("cases.csv", 2, "latency_ms", "ambiguous_number")]


@pytest.mark.parametrize("cell", ["1.5 s", "$5", "1,23,4", "12 34", "<5", "ms", "inf", "-1"])
def test_invalid_latency_is_rejected(write_file, cell):
    assert capture_problem(load_cases, write_latency_csv(write_file, [cell])).field == "latency_ms"


def test_json_string_is_parsed_like_numeric_cell(write_file):
    rows = [{"input": "Hi", "latency_ms": latency} for latency in ("N/A", "12,5", 1.234)]

    cases = load_cases(write_file("cases.json", json.dumps(rows)))

    assert [case.get("latency_ms") for case in cases] == [None, 12.5, 1.234]


@given(
    st.integers(0, 10**12).map(lambda thousandths: Decimal(thousandths).scaleb(-3)),
    st.sampled_from([",.", ".,", " ,", "'."]),
)
def test_formatted_number_round_trips(number, marks):
    cell = f"{number:,}".translate(str.maketrans(",.", marks))

    assert parse_number(cell, "latency_ms", lambda _: {marks[1]}) == str(number)
