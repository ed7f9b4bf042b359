import pytest
from django.http import QueryDict
from hypothesis import given
from hypothesis import strategies as st

from policies.validators import parse_policy
from runs.gates.services import load_run_aggregate
from runs.lifecycle.transitions import reopen_cases
from runs.selectors.cases import PREVIEW_CHARS, Breakdown, list_breakdown_keys, load_case_rows
from runs.selectors.filters import FLAGS, STATUS_FILTERS, CaseFilter
from tests.support.review import dismiss_finding
from tests.support.runs import build_live_suite, build_policy, build_recorded_suite, execute_run
from tests.support.servers import build_completion

UNKNOWN_ASSERTIONS = [{"type": "no_such_type", "name": "odd"}]


@pytest.fixture
def mixed_run(run_suite):
    return run_suite(
        build_recorded_suite(
            {"output": "yes", "cost_usd": 0.1, "latency_ms": 30, "metadata": {"tier": 1}},
            {"output": "No, Ünïcode", "cost_usd": 0.3, "metadata": {"tier": "1", "lang": "de"}},
            {"output": None, "metadata": {"tier": 2}},
            {
                "output": "yes 100%",
                "cost_usd": 0,
                "latency_ms": 90,
                "assertions": UNKNOWN_ASSERTIONS,
            },
            {"output": "yes, 4111 1111 1111 1111", "input": "x" * 300 + ' the "tail"'},
        )
    )


def filter_case_numbers(run, **fields):
    return [
        position + 1
        for position in CaseFilter(**fields).list_positions(run, load_run_aggregate(run))
    ]


def test_each_filter_field_selects_matching_cases(mixed_run):
    expected = [
        ({}, [1, 2, 3, 4, 5]),
        ({"status": "failed"}, [2, 5]),
        ({"status": "not_passed"}, [2, 3, 5]),
        ({"status": "undecided"}, [4]),
        ({"status": "not_run"}, []),
        ({"status": "nonsense"}, []),
        ({"flag": "critical"}, [5]),
        ({"flag": "status:passed"}, []),
        ({"assertion": "odd"}, [4]),
        ({"assertion_type": "contains"}, [2]),
        ({"metadata": {"tier": 1}}, [1, 2]),
        ({"metadata": {"tier": "1", "lang": "de"}}, [2]),
        ({"metadata": {"tier": 1}, "status": "passed"}, [1]),
        ({"order": "cost"}, [2, 1, 4, 3, 5]),
        ({"order": "latency", "status": "not_passed"}, [2, 3, 5]),
        ({"order": "latency"}, [4, 1, 2, 3, 5]),
        ({"order": "score"}, [2, 1, 4, 5, 3]),
    ]

    assert [
        (fields, filter_case_numbers(mixed_run, **fields)) for fields, _ in expected
    ] == expected


@pytest.mark.parametrize("top", [1, 2, 2000])
def test_order_is_independent_of_top_size(mixed_run, monkeypatch, top):
    monkeypatch.setattr("runs.selectors.filters._PARTIAL_SORT_SIZE", top)

    ranking = CaseFilter(order="cost").list_positions(mixed_run, load_run_aggregate(mixed_run))

    assert (ranking[:2], ranking[1:9], ranking[-1]) == ([1, 0], [0, 3, 2, 4], 4)
    assert [ranking.index(position) for position in range(5)] == [1, 0, 3, 2, 4]
    assert 4 in ranking and 5 not in ranking


def test_search_matches_ids_full_inputs_and_answers_literally(mixed_run):
    expected = {
        "C3": [3],
        "QUESTION 2": [2],
        "üNÏcode": [2],
        'the "TAIL"': [5],
        "%": [4],
        "o_e": [],
        "ü.ï": [],
        "latency_ms": [],
        "tier": [],
    }

    assert {text: filter_case_numbers(mixed_run, q=text) for text in expected} == expected


def test_retried_case_is_flagged_and_superseded_answer_is_not_searched(run_suite, mock_provider):
    mock_provider.behaviour = {"*": {"text": "first"}}
    run = run_suite(build_live_suite(mock_provider.url, "a", "b"))
    assert filter_case_numbers(run, q="first") == [1, 2]
    mock_provider.behaviour = {"*": {"text": "second"}}

    reopen_cases(run=run, cases=["c2"])
    assert (
        filter_case_numbers(run, status="not_run")
        == filter_case_numbers(run, status="undecided")
        == [2]
    )
    execute_run(run)

    assert filter_case_numbers(run, q="first") == [1]
    assert filter_case_numbers(run, flag="retried") == filter_case_numbers(run, q="second") == [2]


def test_rule_provides_filter_for_its_cases(mixed_run):
    rule = {"type": "metadata_pass_rate", "metadata": {"tier": 1}, "minimum": 1}

    assert filter_case_numbers(
        mixed_run, **parse_policy(build_policy(rule))[0].get_case_filter()
    ) == [2]


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8)


@given(
    st.builds(
        CaseFilter,
        status=st.sampled_from(["", *STATUS_FILTERS]),
        flag=st.sampled_from(["", *FLAGS]),
        assertion=TEXT,
        metadata=st.dictionaries(TEXT, TEXT, max_size=3),
        q=TEXT.map(str.strip),
        order=st.sampled_from(["suite", "cost"]),
    )
)
def test_filter_round_trips_through_query_string(chosen):
    parsed = CaseFilter.from_query(QueryDict(chosen.to_query_string() + "&page=2"))

    assert (parsed.to_parameters(), parsed.find_problems()) == (chosen.to_parameters(), [])


def test_misspelt_status_gets_suggestion():
    (problem,) = CaseFilter(status="faild").find_problems()

    assert str(problem) == 'There is no status "faild". Did you mean "failed"?'


def test_rows_keep_order_and_include_reasons(mixed_run):
    rows = load_case_rows(mixed_run, [4, 2, 1, 0])

    assert [(row.key, row.status, row.answer) for row in rows] == [
        ("c5", "failed", "yes, 4111 1111 1111 1111"),
        ("c3", "error", None),
        ("c2", "failed", "No, Ünïcode"),
        ("c1", "passed", "yes"),
    ]
    assert [len(row.reasons) for row in rows] == [1, 1, 1, 0]
    assert rows[0].reasons[0].startswith("Critical finding")
    assert len(rows[0].input) == PREVIEW_CHARS


@pytest.mark.parametrize("worst", ["no", "yes 4111 1111 1111 1111"])
def test_flaky_row_shows_worst_sample(run_suite, http_server, worst):
    replies = iter(["yes", "no", worst])

    async def handle_request(request):
        return build_completion(next(replies))

    run = run_suite(
        build_live_suite(http_server(handle_request), "a", sampling={"samples": 3}), concurrency=1
    )

    (row,) = load_case_rows(run, [0])
    assert (row.flaky, row.passed_samples, row.answer) == (True, 1, worst)
    assert filter_case_numbers(run, flag="flaky") == [1]


def test_groups_are_ranked_worst_first_or_paged_by_name(run_suite, monkeypatch):
    outputs = {"a": ["yes", "yes"], "b": ["yes", "no"], "c": ["no"]}
    cases = [
        {"output": output, "metadata": {"group": name, "all": True}}
        for name in outputs
        for output in outputs[name]
    ]
    cases.append({"output": "yes", "metadata": {"group": "d"}, "assertions": UNKNOWN_ASSERTIONS})
    run = run_suite(build_recorded_suite(*cases))

    def list_groups(page, **kwargs):
        breakdown = Breakdown(run, load_run_aggregate(run), "group", **kwargs)
        return len(breakdown), [(group.value, group.pass_rate) for group in breakdown[page]]

    assert list_breakdown_keys(run) == ["all", "group"]
    assert list_groups(slice(0, 9)) == (4, [("c", 0), ("b", 0.5), ("d", None), ("a", 1)])
    assert list_groups(slice(0, 9), search="B") == (1, [("b", 0.5)])
    monkeypatch.setattr("runs.selectors.cases._MAX_RANKED_ROWS", 3)
    assert list_groups(slice(1, 3)) == (4, [("b", 0.5), ("c", 0)])


def test_search_matches_caseless_and_mixed_scripts(run_suite):
    run = run_suite(build_recorded_suite("可以退款 OK", "不可以", "مرحبا"))

    assert [filter_case_numbers(run, q=text) for text in ("退款 ok", "可以", "رحب")] == [
        [1],
        [1, 2],
        [3],
    ]


def test_row_reasons_exclude_dismissed_finding(run_suite, http_server, user_factory):
    replies = iter(["yes 4111 1111 1111 1111", "no"])

    async def handle_request(request):
        return build_completion(next(replies))

    run = run_suite(
        build_live_suite(http_server(handle_request), "a", sampling={"samples": 2}), concurrency=1
    )
    dismiss_finding(user_factory("reviewer"), run)

    (row,) = load_case_rows(run, [0])
    assert (row.status, row.answer, len(row.reasons)) == ("failed", "no", 1)


def test_passed_row_reports_truncation_and_optional_failure(run_suite, http_server):
    replies = iter([build_completion("yes and", "length"), build_completion("yes")])

    async def handle_request(request):
        return next(replies)

    optional = {"assertions": [{"type": "contains", "value": "and", "required": False}]}
    run = run_suite(
        build_live_suite(http_server(handle_request), "a", {"input": "b", **optional}),
        concurrency=1,
    )

    [truncation_reason], [optional_reason] = (row.reasons for row in load_case_rows(run, [0, 1]))
    assert ("cut off" in truncation_reason, "(optional)" in optional_reason) == (True, True)
