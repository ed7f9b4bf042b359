"""A database written by an earlier version migrates without losing data.

These tests request no Django database fixture, so only the SQLite pass of `make test` runs them.
"""

import csv
import gzip
import html
import io
import json
import os
import re
import sqlite3
import subprocess
import sys
import uuid
from collections import Counter
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree import ElementTree

import psycopg
import pytest

from tests.support.servers import build_completion
from tests.support.services import require_postgres_url

FIXTURE_DIRECTORY = Path(__file__).with_name("fixtures")

RENAMED_TABLES = {
    "review_batch_people": "review_batch_reviewers",
    "review_hold": "review_reviewlock",
    "runs_caller": "runs_remoteclient",
    "runs_providerpace": "runs_providerratelimit",
    "runs_runtally": "runs_runaggregaterecord",
    "runs_sentresults": "runs_remoteresults",
    "suites_label": "suites_metadataindex",
}
RENAMED_COLUMNS = {
    ("review_item", "audit_share"): "audit_probability",
    ("review_item", "judged"): "judge_result",
    ("review_item", "needed"): "required_rating_count",
    ("review_item", "rank"): "priority",
    ("review_item", "repeated"): "is_duplicate",
    ("review_item", "split"): "has_disagreement",
    ("runs_chunk", "holder"): "owner_id",
    ("runs_chunk", "tally"): "aggregate",
    ("runs_providerticket", "holder"): "owner_id",
    ("runs_run", "adjusted"): "has_overrides",
    ("runs_run", "holder"): "owner_id",
    ("runs_run", "left_out"): "omitted_case_count",
    ("runs_run", "retried"): "retried_bitmap",
    ("runs_run", "spent"): "cost_picousd",
    ("runs_runtally", "tally"): "aggregate",
}
# Migrations add rows to these tables.
FRAMEWORK_TABLES = {"auth_permission", "django_content_type", "django_migrations"}
# A migration may add keys to the JSON in these columns. Every other value must be identical.
EXTENDED_JSON_COLUMNS = {("runs_run", "gate"), ("runs_gaterecord", "gate")}

# The paths of the sentences that are generated, not stored, and so may be reworded.
GENERATED_ON_EXPORT = {"junit.children[].children[].children[].message"}
GENERATED_ON_GATING = {"json.guards[].reason", "json.quality_policy.rules[].reason"}


def list_lost_values(old, new, generated_paths=frozenset(), path=""):
    """Return the (path, old value, new value) of each value of `old` that differs in `new`.

    `new` may have additional keys. At `generated_paths`, only the type and the numbers must match.
    """
    if isinstance(old, dict) and isinstance(new, dict):
        children = [(value, new.get(key, ...), f"{path}.{key}") for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        children = [(*pair, f"{path}[]") for pair in zip(old, new, strict=True)]
    elif path in generated_paths and isinstance(old, str) and isinstance(new, str):
        is_kept = bool(new) == bool(old) and count_numbers(old) <= count_numbers(new)
        return [] if is_kept else [(path, old, new)]
    else:
        expected = pytest.approx(old) if isinstance(old, float) else old
        return [] if new == expected else [(path, old, new)]
    return [
        lost_value
        for old_child, new_child, child_path in children
        for lost_value in list_lost_values(old_child, new_child, generated_paths, child_path)
    ]


def count_numbers(text):
    return Counter(re.findall(r"\d+(?:\.\d+)?", text))


def iter_strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(child)


def parse_xml_element(element):
    children = [parse_xml_element(child) for child in element if child.tag != "properties"]
    return {"tag": element.tag, **element.attrib, "children": children}


PARSERS = {
    "json": json.loads,
    "agentic-evals": json.loads,
    "jsonl": lambda text: list(map(json.loads, text.splitlines())),
    "csv": lambda text: list(csv.DictReader(io.StringIO(text))),
    "junit": lambda text: parse_xml_element(ElementTree.fromstring(text)),
}


def extract_text_values(export, stored_strings):
    """Count the numbers of a console, Markdown or HTML export, and find its `stored_strings`."""
    text = html.unescape(
        re.sub(r"(?s)\x1b\[\d+m|<style.*?</style>|<[^>]+>|%\d[\dA-F]", " ", export)
    )
    return count_numbers(text) + Counter(string for string in stored_strings if string in text)


def list_lost_export_values(old_exports, new_exports):
    report = json.loads(old_exports["json"])
    # The gate of an unfinished run is computed on export.
    is_completed = report["state"] == "completed"
    generated_paths = GENERATED_ON_EXPORT | (set() if is_completed else GENERATED_ON_GATING)
    stored_strings = set(iter_strings([report["suite"], report["target"], report["cases"]]))
    # Two changes that CHANGELOG.md lists: a headline says "failed" where a rule failed and the
    # status is "unavailable", and a JUnit classname includes the target.
    stored_strings.discard("unavailable")
    classname = f'classname="{report["suite"]}'
    junit = new_exports["junit"].replace(f"{classname}.{report['target']}", classname)
    new_exports, lost_values = new_exports | {"junit": junit}, []
    for name, old in old_exports.items():
        new = new_exports[name]
        if parse := PARSERS.get(name):
            lost_values += list_lost_values(parse(old), parse(new), generated_paths, name)
        if name == "junit" or not parse:
            old_values, new_values = (
                extract_text_values(text, stored_strings) for text in (old, new)
            )
            lost_values += [(name, value, None) for value in old_values - new_values]
    return lost_values


class Installation:
    """An EVALWORKS_HOME with its own database: PostgreSQL at `url`, or else SQLite."""

    def __init__(self, home, url=""):
        self.home, self.url = home, url
        self.env = os.environ | {"EVALWORKS_HOME": str(home), "EVALWORKS_DATABASE_URL": url}

    def connect(self):
        if self.url:
            return closing(psycopg.connect(self.url, autocommit=True))
        return closing(sqlite3.connect(self.home / "evalworks.sqlite3"))

    def load_dump(self, sql):
        with self.connect() as connection:
            (connection.execute if self.url else connection.executescript)(sql)

    def read_tables(self):
        """Return each table as {column: values}, in the order of its primary key."""
        query = (
            "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
            if self.url
            else "SELECT name FROM sqlite_master WHERE type = 'table' AND name != 'sqlite_sequence'"
        )
        tables = {}
        with self.connect() as connection:
            for [table] in connection.execute(query).fetchall():
                cursor = connection.execute(f"SELECT * FROM {table}")
                names, rows = [column[0] for column in cursor.description], cursor.fetchall()
                key_index = names.index("id") if "id" in names else 0
                rows.sort(key=lambda row: row[key_index])
                tables[table] = {
                    name: [row[index] for row in rows] for index, name in enumerate(names)
                }
        return tables

    def run_python(self, *arguments, exit_code=0):
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.home,
            env=self.env,
            capture_output=True,
            text=True,
        )
        assert result.returncode == exit_code, result.stderr
        return json.loads(result.stdout)

    def migrate_and_read(self, *reader_names):
        return self.run_python(FIXTURE_DIRECTORY / "read.py", *reader_names)


@pytest.fixture
def installation(tmp_path, vendor):
    if vendor == "sqlite":
        yield Installation(tmp_path)
        return
    server_url, name = require_postgres_url(), f"evalworks_upgrade_{uuid.uuid4().hex}"
    with psycopg.connect(server_url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield Installation(tmp_path, urlsplit(server_url)._replace(path=f"/{name}").geturl())
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


def read_fixture_text(path):
    return gzip.decompress(path.read_bytes()).decode()


def assert_every_column_is_kept(old_tables, new_tables):
    for table, column in RENAMED_COLUMNS:
        # The comparison below detects a swapped or reset column only if its values are unique.
        values = old_tables[table][column]
        assert any(values), (table, column)
        assert list(old_tables[table].values()).count(values) == 1, (table, column)
    for table in RENAMED_TABLES:
        assert all(old_tables[table].values()), table
    for table in old_tables.keys() - FRAMEWORK_TABLES:
        for column, old_values in old_tables[table].items():
            new_table = new_tables[RENAMED_TABLES.get(table, table)]
            new_values = new_table[RENAMED_COLUMNS.get((table, column), column)]
            if (table, column) in EXTENDED_JSON_COLUMNS:
                old_gates, new_gates = ([*map(json.loads, v)] for v in (old_values, new_values))
                assert list_lost_values(old_gates, new_gates) == [], (table, column)
            else:
                assert new_values == old_values, (table, column)


@pytest.mark.parametrize("vendor", ["sqlite", "postgresql"])
def test_database_of_5a14ccf_keeps_every_value_and_resumes(installation, vendor, http_server):
    requests = []

    async def answer_request(request):
        prompt = (await request.json())["messages"][-1]["content"]
        requests.append((int(prompt), request.headers["Authorization"]))
        return build_completion(f"New answer {prompt}")

    text = read_fixture_text(FIXTURE_DIRECTORY / f"5a14ccf-{vendor}.json.gz")
    fixture = json.loads(text.replace("PROVIDER_ORIGIN", http_server(answer_request)))
    secrets, old_exports = fixture["secrets"], fixture["exports"]
    installation.env["EVALWORKS_SECRET_KEY"] = secrets["secret_key"]
    installation.env["FIXTURE_TOKEN"] = secrets["token"]
    installation.load_dump(fixture["sql"])
    old_tables = installation.read_tables()

    [new_exports] = installation.migrate_and_read("exports")

    new_tables = installation.read_tables()
    assert_every_column_is_kept(old_tables, new_tables)
    # Backfilled: every reviewer rates the batch, and only case "d" had its rating withdrawn.
    assert new_tables["review_batch"]["requires_all_reviewers"] == [True]
    items = new_tables["review_item"]
    reopened = zip(items["run_id"], items["position"], items["reopened"], strict=True)
    assert [position for run_id, position, flag in reopened if flag and run_id == 1] == [3]
    assert new_exports.keys() == old_exports.keys()
    for key, exports in old_exports.items():
        assert list_lost_export_values(exports, new_exports[key]) == []

    decrypted, regated_exports = installation.migrate_and_read("secrets", "regate")

    assert decrypted == {
        "token": {"name": "CI", "role": "reviewer", "creator": "eve"},
        "provider_key": secrets["provider_key"],
        "webhook_secret": secrets["webhook_secret"],
    }
    for key, exports in old_exports.items():
        old_report, new_report = (json.loads(e["json"]) for e in (exports, regated_exports[key]))
        if old_report["partial"]:
            # As CHANGELOG.md lists, a new gate of a partial run has no verdict.
            old_report["verdict"] = None
        assert list_lost_values(old_report, new_report, GENERATED_ON_GATING, "json") == []

    killed_run_key = list(old_exports)[-1]
    report = installation.run_python(
        "-m", "evals_project", "resume", killed_run_key, "--format", "json", exit_code=1
    )

    # The killed run stored 11 of 20 answers. Its assertion passes the even ones.
    authorization = f"Bearer {secrets['provider_key']}"
    assert sorted(requests) == [(index, authorization) for index in range(11, 20)]
    assert [(case["samples"][0]["output"], case["status"]) for case in report["cases"]] == [
        (f"{'Old' if index < 11 else 'New'} answer {index}", "failed" if index % 2 else "passed")
        for index in range(20)
    ]
    assert (report["state"], report["summary"]["pass_rate"]) == ("completed", 0.5)
    assert report["summary"]["total_cost_usd"] == pytest.approx(20 * 0.002)


@pytest.mark.parametrize(
    "path", sorted(FIXTURE_DIRECTORY.glob("format-*.json.gz")), ids=lambda path: path.name
)
def test_migration_keeps_every_row_and_report(path, tmp_path):
    fixture, installation = json.loads(read_fixture_text(path)), Installation(tmp_path)
    installation.load_dump(fixture["sql"])
    old_tables = installation.read_tables()

    exports, regated_exports = installation.migrate_and_read("reports", "regate")

    assert exports.keys() == regated_exports.keys() == fixture["reports"].keys()
    assert exports
    for key, old_report in fixture["reports"].items():
        report, regated_report = (json.loads(e[key]["json"]) for e in (exports, regated_exports))
        assert list_lost_values(old_report, report) == []
        assert list_lost_values(old_report, regated_report, GENERATED_ON_GATING, "json") == []
    new_tables = installation.read_tables()
    for table, columns in old_tables.items():
        new_columns = new_tables.get(table) or new_tables[RENAMED_TABLES[table]]
        assert max(map(len, new_columns.values())) >= max(map(len, columns.values())), table
