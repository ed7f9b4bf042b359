"""What `--dry-run` counts, and where it writes it."""

import json

import pytest

from engine.core.settings import Options
from runs.execution.runtime import Runtime
from runs.models import Run
from runs.preflight.drafts import open_draft
from runs.preflight.estimates import estimate_run
from tests.support.runs import build_live_suite, build_recorded_suite

JUDGE_SETTINGS = {
    "assertions": [{"type": "llm_judge", "criteria": "Polite."}],
    "judge": "local/judge",
}


@pytest.fixture
def count_calls(suite_file, mock_provider):
    """Return a function that estimates (new calls, reused calls) by role."""

    def estimate_calls(suite, reuse=True):
        before = json.dumps(mock_provider.stats)
        with (
            open_draft(suite_file(suite)) as draft,
            Runtime(draft.plan, Options(reuse=reuse)) as runtime,
        ):
            run_estimate = estimate_run(
                draft.select_cases(), runtime.session, suite_name=draft.name
            )
        assert json.dumps(mock_provider.stats) == before
        return {entry.role: (entry.calls, entry.reused) for entry in run_estimate.calls}

    return estimate_calls


def test_calls_that_would_be_reused_are_not_counted(run_suite, count_calls, mock_provider):
    run_suite(build_live_suite(mock_provider.url, *"ab", **JUDGE_SETTINGS))
    larger_suite = build_live_suite(
        mock_provider.url, *"abc", **JUDGE_SETTINGS, sampling={"samples": 2}
    )
    stricter = build_live_suite(mock_provider.url, *"ab", **JUDGE_SETTINGS)
    stricter["assertions"] = [{"type": "llm_judge", "criteria": "Very polite."}]

    assert count_calls(larger_suite) == {"target": (4, 2), "judge": (4, 2)}
    assert count_calls(larger_suite, reuse=False) == {"target": (6, 0), "judge": (6, 0)}
    assert count_calls(stricter) == {"target": (0, 2), "judge": (2, 0)}


def test_only_changed_recorded_answer_is_judged_again(run_suite, count_calls, mock_provider):
    settings = JUDGE_SETTINGS | {"providers": {"local": {"base_url": mock_provider.url}}}
    run_suite(build_recorded_suite("a", "b", **settings))

    assert count_calls(build_recorded_suite("a", "changed", **settings)) == {"judge": (1, 1)}


def test_estimate_is_written_to_out_path(evalworks, suite_file, tmp_path):
    path = suite_file(build_recorded_suite("yes", "no"))

    output = evalworks("run", path, "--dry-run", "--out", "cost.json").stdout

    assert output == "2 cases, 0 calls\n"
    assert json.loads((tmp_path / "cost.json").read_text())["cases"] == 2
    assert not Run.objects.exists()


def test_confirmation_checks_of_non_english_replies_are_counted(
    transactional_db, count_calls, mock_provider
):
    spanish, assertions = "He reservado su mesa.", [{"type": "false_confirmation"}]
    settings = {
        "judge": JUDGE_SETTINGS["judge"],
        "providers": {"local": {"base_url": mock_provider.url}},
    }
    replies = [(spanish, []), (spanish, [{"tool_name": "book"}]), ("Which day?", [])]
    cases = [{"output": output, "trace": {"spans": spans}} for output, spans in replies]
    live_suite = build_live_suite(
        mock_provider.url,
        "Quiero reservar una mesa.",
        "Book a table.",
        judge=JUDGE_SETTINGS["judge"],
    )

    assert count_calls(build_recorded_suite(*cases, **settings)) == {"judge": (1, 0)}
    assert count_calls(build_recorded_suite(*cases, **settings, assertions=assertions)) == {
        "judge": (2, 0)
    }
    assert count_calls(live_suite) == {"target": (2, 0)}
    assert count_calls(live_suite | {"assertions": assertions}) == {
        "target": (2, 0),
        "judge": (1, 0),
    }


@pytest.mark.parametrize("tool_results", [None, {}])
def test_estimate_names_max_steps_only_for_tool_loop(transactional_db, suite_file, tool_results):
    case = {"input": "a", "tool_results": tool_results}
    suite = build_live_suite(
        "http://127.0.0.1:1", case, target={"model": "local/m", "max_steps": 37}
    )

    with open_draft(suite_file(suite)) as draft, Runtime(draft.plan, Options()) as runtime:
        estimate = estimate_run(draft.select_cases(), runtime.session, suite_name=draft.name)

    assert ("37" in estimate.basis) == (tool_results is not None)
