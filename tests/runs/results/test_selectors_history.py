from runs.lifecycle.transitions import reopen_cases
from runs.results.selectors import load_case_history, load_version_content
from tests.support.runs import build_live_suite, execute_run

JUDGED = {"judge": "local/judge", "assertions": [{"type": "llm_judge", "criteria": "Good"}]}


def list_versions(run, sample=0):
    versions = load_case_history(run=run, position=0)[sample]
    return [(version.status, version.new_answer, version.superseded) for version in versions]


def test_each_grade_is_paired_with_the_answer_that_it_scored(run_suite, mock_provider):
    mock_provider.behaviour = {"model": {"status": 500}}
    run = run_suite(build_live_suite(mock_provider.url, "hello", **JUDGED), retries=0)
    for behaviour in (
        {"model": {"text": "first"}, "judge": {"status": 500}},
        {"judge": {"pick": "low"}},
        {"model": {"text": "second"}},
    ):
        mock_provider.behaviour = behaviour
        reopen_cases(run=run, cases=["c1"])
        execute_run(run)

    assert list_versions(run) == [
        ("error", True, True),
        ("unavailable", True, True),
        ("failed", False, True),
        ("passed", True, False),
    ]
    contents = map(load_version_content, load_case_history(run=run, position=0)[0])
    assert [(answer.output, grade.score) for answer, grade in contents] == [
        (None, None),
        ("first", None),
        ("first", 0),
        ("second", 100),
    ]


def test_answer_awaiting_retry_has_no_grade(run_suite, mock_provider):
    mock_provider.behaviour = {"judge": {"status": 500}}
    run = run_suite(build_live_suite(mock_provider.url, "hello", **JUDGED), retries=0)

    reopen_cases(run=run, errors=True)

    assert list_versions(run) == [("unavailable", True, True), (None, False, False)]
    answer, grade = load_version_content(load_case_history(run=run, position=0)[0][-1])
    assert (answer.output, grade) == ("hello", None)


def test_samples_and_cases_keep_their_own_histories(run_suite, mock_provider):
    run = run_suite(build_live_suite(mock_provider.url, "yes", "no", sampling={"samples": 2}))

    reopen_cases(run=run, cases=["c1"])
    execute_run(run)

    assert (
        list_versions(run, 0)
        == list_versions(run, 1)
        == [("passed", True, True), ("passed", True, False)]
    )
    assert [len(versions) for versions in load_case_history(run=run, position=1).values()] == [1, 1]


def test_a_case_that_has_not_run_has_no_history(queue_suite, mock_provider):
    assert (
        load_case_history(run=queue_suite(build_live_suite(mock_provider.url, "yes")), position=0)
        == {}
    )
