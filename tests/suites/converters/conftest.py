import json
from types import SimpleNamespace

import pytest
import yaml

from engine.core.settings import Options
from runs.lifecycle.creation import RunOrigin
from runs.preflight.drafts import create_run_from_draft, open_draft
from suites.converters.services import convert_files, write_conversion
from tests.support.runs import execute_run, get_report


@pytest.fixture
def write_file(tmp_path):
    def write_content(name, content):
        if name.endswith(".jsonl") and not isinstance(content, str):
            content = "".join(json.dumps(line) + "\n" for line in content)
        elif not isinstance(content, str):
            content = json.dumps(content) if name.endswith(".json") else yaml.safe_dump(content)
        (tmp_path / name).write_text(content)
        return tmp_path / name

    return write_content


@pytest.fixture
def run_file(transactional_db):
    def run_suite_file(path, **draft_options):
        with open_draft(path, **draft_options) as draft:
            run = create_run_from_draft(draft=draft, options=Options(), origin=RunOrigin())
        report = get_report(execute_run(run))
        statuses = [case["status"] for case in report["cases"]]
        warnings = list(draft.warnings)
        return SimpleNamespace(run=run, report=report, statuses=statuses, warnings=warnings)

    return run_suite_file


@pytest.fixture
def import_files(tmp_path):
    def convert_paths(*paths):
        converted, output_path = convert_files(paths=paths), tmp_path / "out.yaml"
        write_conversion(converted=converted, path=output_path)
        text = output_path.read_text()
        return SimpleNamespace(
            path=output_path, text=text, value=yaml.safe_load(text), notes=converted.notes
        )

    return convert_paths
