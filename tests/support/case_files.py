import io
import json
import zipfile

import openpyxl
import pytest

from engine.core.exceptions import InvalidInputError
from engine.plan import Plan
from policies.validators import find_policy_problems
from suites.files.cases import read_cases
from suites.files.loader import spool_cases
from suites.suite_file import load_suite

SUITE_YAML = """\
name: 2024
x-shared: &polite {type: contains, value: 010, required: no, weight: "2"}
target: {model: local/small, prompt: "Answer: {{question}}"}
judge: local/large
assertions:
  - *polite
  - {type: contains, value: "{{expected}}"}
cases:
  - {id: 007, vars: {question: 1.10}, expected: No, context: One text, metadata: {n: 2}}
  - {vars: {question: true}, expected: 42}
policy: {schema_version: 1, rules: [{id: all, type: overall_pass_rate, minimum: 0}]}
"""


def build_model_plan(prompt, **plan):
    return Plan.model_validate({"target": {"model": "local/small", "prompt": prompt}, **plan})


DEFAULT_PLAN = build_model_plan("Hello", assertions=[{"type": "contains", "value": "a"}])


def parse_spooled_cases(spool):
    return [json.loads(case.body) for batch in spool.iter_batches() for case in batch]


def load_cases(path, plan=DEFAULT_PLAN, **options):
    with spool_cases(read_cases(path, **options), plan) as spool:
        return parse_spooled_cases(spool)


def load_suite_with_cases(path, **options):
    suite = load_suite(path, check_policy=find_policy_problems, **options)
    with suite.cases as cases:
        return suite, parse_spooled_cases(cases)


def load_warnings(path, plan=DEFAULT_PLAN, **options):
    with spool_cases(read_cases(path, **options), plan) as spool:
        return spool.warnings


def capture_input_error(function, *arguments, **options):
    with pytest.raises(InvalidInputError) as exc_info:
        function(*arguments, **options)
    return str(exc_info.value)


def capture_problems(function, *arguments, **options):
    """Return the problems of the InvalidInputError that the call must raise."""
    with pytest.raises(InvalidInputError) as exc_info:
        function(*arguments, **options)
    return exc_info.value.problems


def capture_problem(function, *arguments, **options):
    """Return the only problem of the InvalidInputError that the call must raise."""
    [problem] = capture_problems(function, *arguments, **options)
    return problem


def summarize_problems(problems):
    return [(problem.file, problem.line, problem.field, problem.code) for problem in problems]


def get_error_codes(function, *arguments, **options):
    return [problem.code for problem in capture_problems(function, *arguments, **options)]


def build_workbook(rows, change=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if change:
        change(book)
    book.save(data := io.BytesIO())
    return data.getvalue()


def replace_zip_part(data, name, transform):
    with (
        zipfile.ZipFile(io.BytesIO(data)) as source_archive,
        zipfile.ZipFile(buffer := io.BytesIO(), "w", 8) as output_archive,
    ):
        for part in source_archive.namelist():
            output_archive.writestr(
                part,
                transform(source_archive.read(part)) if name in part else source_archive.read(part),
            )
    return buffer.getvalue()
