"""Metadata keys that differ only in letter case or spacing are equal in every case filter."""

import gzip
import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

from hypothesis import given, settings
from hypothesis import strategies as st
from pyroaring import BitMap

from engine.core.cases import is_metadata_match, normalize_key
from engine.core.settings import Options
from policies.services import create_policy_version
from runs.comparisons.comparison import Comparison
from runs.lifecycle.creation import RunOrigin
from runs.preflight.drafts import create_run_from_draft, open_draft
from runs.reports.saved import SavedReport
from suites.case_sets import find_positions_by_metadata, store_case_set
from suites.files.spool import SpooledCase
from suites.services.cases import save_case
from tests.runs.gates.test_suite_changes import save_report
from tests.support.runs import build_policy, build_recorded_suite, execute_run
from tests.test_stored_formats import FIXTURE_DIRECTORY

SPELLINGS = ["user_tier", "User Tier", " USER-TIER ", "user\u00a0\u00a0tier", "\uff35ser_tier"]
keys = st.sampled_from([*SPELLINGS, "usertier", "Größe", "GRÖSSE"])
entries = st.tuples(keys, st.sampled_from(["a", "b", ["a"], ["a", "b"]]))
metadata, groups = (st.lists(entries, min_size=size, max_size=3).map(dict) for size in (0, 1))


@given(st.text(max_size=8))
def test_normalize_key_is_idempotent(key):
    assert normalize_key(normalize_key(key)) == normalize_key(key)


def test_metadata_index_agrees_with_in_memory_matching(db):
    @settings(max_examples=40)
    @given(st.lists(metadata, min_size=1, max_size=5), groups, st.booleans())
    def check_selection(cases, group, in_lists):
        batch = [
            SpooledCase(str(index), "", "", "{}", case_metadata)
            for index, case_metadata in enumerate(cases)
        ]
        expected = [
            index
            for index, case_metadata in enumerate(cases)
            if is_metadata_match(case_metadata, group, in_lists)
        ]

        assert (
            list(find_positions_by_metadata(store_case_set(batches=[batch]).pk, group, in_lists))
            == expected
        )

    check_selection()


def test_rules_filters_conditions_and_groups_share_one_key(run_with_options, suite_file, tmp_path):
    cases = [{"output": "yes", "metadata": {key: "gold"}} for key in SPELLINGS]
    rules = build_policy(
        {"type": "metadata_pass_rate", "metadata": {"USER tier": "gold"}, "minimum": 1}
    )
    conditional = {"type": "length", "max": 9, "when": {"User_Tier": "gold"}}
    suite = build_recorded_suite(*cases, "yes", policy=rules)
    suite["assertions"].append(conditional)

    run = run_with_options(suite)
    report = SavedReport(save_report(run, tmp_path / "report.json"))
    report.apply_policy(suite_file(rules, "policy.json"))

    for gate in (run.gate, report.gate):
        assert gate["quality_policy"]["rules"][0]["sample_count"] == 5
    assert report.aggregate.assertions["length", "length"].total == 5
    assert run_with_options(suite, metadata={"user tier": "gold"}).case_count == 5
    assert [group["cases"] for group in Comparison(base=run, run=run).groups] == [5]


def test_a_case_saved_before_the_policy_counts_under_its_rule(run_suite):
    suite = run_suite(
        build_recorded_suite({"output": "yes", "metadata": {"priority": "high"}})
    ).suite
    save_case(
        suite=suite, raw_case={"input": "q", "output": "no", "metadata": {"Priority": "high"}}
    )
    rules = build_policy(
        {"type": "metadata_pass_rate", "metadata": {"priority": "high"}, "minimum": 1}
    )
    create_policy_version(suite=suite, definition=rules)
    suite.refresh_from_db()

    with open_draft(suite) as draft:
        run = execute_run(create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin()))

    assert (run.status, run.gate["quality_policy"]["rules"][0]["actual"]) == ("failed", 0.5)


def test_migrated_metadata_index_matches_any_spelling(tmp_path):
    stored = json.loads(gzip.decompress((FIXTURE_DIRECTORY / "format-3.json.gz").read_bytes()))
    with closing(sqlite3.connect(tmp_path / "evalworks.sqlite3")) as database:
        database.executescript(stored["sql"])
        database.executemany(
            "INSERT INTO suites_label (case_set_id, key, value, positions) VALUES (1, ?, 'x', ?)",
            [(key, BitMap([index]).serialize()) for index, key in enumerate(SPELLINGS)],
        )
        database.commit()
    code = (
        "from evals_project import boot; boot.initialize_installation();"
        "from suites.case_sets import find_positions_by_metadata;"
        "print(len(find_positions_by_metadata(1, {'User tier': 'x'})))"
    )
    env = os.environ | {"EVALWORKS_HOME": str(tmp_path), "EVALWORKS_DATABASE_URL": ""}

    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "5\n"
