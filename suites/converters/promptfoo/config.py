"""Conversion of a promptfoo config and its tests to a suite."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any

from pydantic import Field

from engine.core.exceptions import Problem
from engine.core.json_values import to_hashable
from engine.core.limits import MAX_SAMPLES, MAX_TARGETS
from engine.core.spec import Ratio, Text
from engine.core.template import iter_placeholders
from engine.core.text import sanitize_text, suggest_closest, to_text, truncate_text
from suites.converters.base import (
    ConversionError,
    Fields,
    SourceModel,
    deduplicate_names,
    drop_empty,
    to_percent,
)
from suites.converters.promptfoo.assertions import TRANSFORMS, AssertionConverter
from suites.converters.promptfoo.providers import (
    Prompt,
    ProviderConverter,
    SourceProvider,
    read_prompts,
)
from suites.converters.promptfoo.reader import (
    STRUCTURED_SUFFIXES,
    ConfigReader,
    SourceLocation,
    get_variable,
    has_template_logic,
    is_file_reference,
    list_entries,
    render_template,
)
from suites.files.columns import ColumnMapping
from suites.files.csv import read_csv_grid
from suites.files.documents import Document
from suites.files.records import read_raw_records
from suites.files.source import InputFile
from suites.files.validators import BUILT_IN_VARIABLES

_WITH_DEFAULT_THRESHOLD = re.compile(r"(not-)?(context-.*|cost|latency|levenshtein)")
_THRESHOLD_COLUMN = re.compile(r"__config:__expected(\d{0,3}):threshold")

# The limit exists because an import is held entirely in memory.
MAX_TESTS = 100_000
_TOO_MANY_TESTS_PROBLEM = Problem(
    f"Exceeds the limit of {MAX_TESTS:,} tests per import.", code="too_many_cases"
)
_MEDIA_SUFFIXES = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp3", ".wav", ".mp4")
# Test and option keys that change the request or the verdict, and have no equivalent.
_UNSUPPORTED_TEST_KEYS = (
    *("provider", "providers", "prompts", "assertScoringFunction"),
    *("transformVars", "storeOutputAs"),
)
_SUPPORTED_OPTIONS = (
    *("prefix", "suffix", "disableVarExpansion", "disableDefaultAsserts", "runSerially"),
    *("rubricPrompt", "factuality", *TRANSFORMS),
)
_CONVERTED_KEYS = ("description", "prompts", "providers", "targets", "tests", "defaultTest")
# These keys add tests or change verdicts. Others only affect how promptfoo runs or reports.
_UNSUPPORTED_CONFIG_KEYS = ("scenarios", "redteam", "extensions")
_IGNORED_KEYS = ("$schema", "evaluateOptions", "assertionTemplates", "outputPath", "sharing")
_AFFIX_VARIABLES = ("test_prefix", "test_suffix")

LocatedCases = list[tuple[Fields, SourceLocation]]

# A CSV cell that starts with none of these types is text that the answer must equal.
_CSV_ASSERTION_TYPES = (
    r"i?contains(?:-all|-any)?|(?:contains|is)-(?:html|json|sql|xml)|is-refusal|is-valid-[a-z-]+"
    r"|(?:agent|llm|search)-rubric|(?:answer|context|conversation)-relevance|bleu|gleu|meteor|pi"
    r"|context-(?:faithfulness|recall)|classifier|cost|equals|factuality|finish-reason|g-eval"
    r"|guardrails|javascript|python|ruby|latency|levenshtein|model-graded-[a-z]+|moderation"
    r"|perplexity(?:-score)?|regex|rouge-[lns]|similar|starts-with|tool-call-f1|skill-used"
    r"|trajectory|trace-[a-z-]+|webhook|word-count"
)
_CSV_ASSERTION = re.compile(
    rf"((?:not-)?(?:{_CSV_ASSERTION_TYPES}))(?:\((\d+(?:\.\d+)?)\))?(?::(.*))?", re.DOTALL
)
_CSV_TYPE_ALIASES = {
    "grade": "llm-rubric",
    "fn": "javascript",
    "eval": "javascript",
    "file": "javascript",
}


def read_csv_tests(reader: ConfigReader, path: Path) -> Iterator[tuple[Fields, SourceLocation]]:
    """Yield the tests in a CSV file, as the mappings that a YAML file would contain."""
    source = InputFile.from_path(path)
    grid = read_csv_grid(source, ColumnMapping(None))
    names: list[str] = []
    for line, _, cells, problem in grid.iter_records():
        if problem:
            raise source.build_error(problem, line)
        if not names:
            names = [sanitize_text(cell).strip() for cell in cells]
            if len(set(filter(None, names))) < len(list(filter(None, names))):
                raise source.build_error(
                    "Two columns have the same name. Rename one.", line, code="duplicate_column"
                )
        elif len(cells) != len(names):
            message = f"Has {len(cells)} cells, but the header has {len(names)}. Check its quotes."
            raise source.build_error(message, line, code="wrong_cell_count")
        else:
            row = {
                name: sanitize_text(cell) for name, cell in zip(names, cells, strict=True) if name
            }
            yield _parse_csv_test(row), SourceLocation(source.name, line=line)
    for warning in grid.warnings:
        reader.add_note(SourceLocation(source.name), warning.message, warning.code)


def _parse_csv_test(row: dict[str, str]) -> Fields:
    nonblank_cells = {name: cell for name, cell in row.items() if cell.strip()}
    metric = drop_empty(metric=nonblank_cells.get("__metric"))
    checks = [
        _parse_csv_assertion(cell.strip()) | metric
        for name, cell in nonblank_cells.items()
        if name.startswith("__expected")
    ]
    for name, cell in nonblank_cells.items():
        if column_match := _THRESHOLD_COLUMN.fullmatch(name):
            number = int(column_match[1] or 1)
            for check in checks[number - 1 : number]:
                check["threshold"] = cell.strip()
    return {"assert": checks} | drop_empty(
        vars={name: cell for name, cell in row.items() if not name.startswith("__")},
        description=nonblank_cells.get("__description"),
        threshold=nonblank_cells.get("__threshold"),
        providerOutput=nonblank_cells.get("__providerOutput"),
        options=drop_empty(prefix=row.get("__prefix") or None, suffix=row.get("__suffix") or None),
        metadata=dict(_parse_csv_metadata(nonblank_cells)),
    )


def _parse_csv_metadata(row: dict[str, str]) -> Iterator[tuple[str, Any]]:
    for name, cell in row.items():
        if (key := name.removeprefix("__metadata:")) == name:
            continue
        if key.endswith("[]"):
            yield (
                key[:-2],
                [item.strip().replace("\\,", ",") for item in re.split(r"(?<!\\),", cell)],
            )
        else:
            yield key, cell


def _parse_csv_assertion(cell: str) -> Fields:
    prefix, colon, rest = cell.partition(":")
    is_text_file = prefix == "file" and not re.search(r"\.([cm]?[jt]s|py)(:\w+)?$", rest)
    if colon and prefix in _CSV_TYPE_ALIASES and not is_text_file:
        return {"type": _CSV_TYPE_ALIASES[prefix], "value": rest.strip()}
    if not (cell_match := _CSV_ASSERTION.fullmatch(cell)):
        return {"type": "equals", "value": cell}
    assertion_type, threshold, value = cell_match.groups()
    if threshold is None and _WITH_DEFAULT_THRESHOLD.fullmatch(assertion_type):
        threshold = "0.75"
    return drop_empty(type=assertion_type, threshold=threshold, value=value and value.strip())


class SourceTest(SourceModel):
    description: Text | None = None
    vars: Any = None
    checks: Any = Field(None, alias="assert")
    threshold: Ratio | None = None
    metadata: dict[str, Any] | None = None
    options: dict[str, Any] | None = None
    output: Any = Field(None, alias="providerOutput")


class CaseConverter:
    """Converts each test to one case per combination of its variables."""

    def __init__(self, reader: ConfigReader, providers: ProviderConverter) -> None:
        self._reader, self._providers = reader, providers
        self._case_count = 0
        # Placeholder assertions for the entries whose tests could not be read.
        self.placeholder_assertions: list[Fields] = []
        self._default_test = next(self._iter_tests("defaultTest"), (SourceTest(), reader.root))

    def convert_tests(self) -> list[tuple[Fields, SourceLocation]]:
        """Return (case, location) pairs. `vars` still have their promptfoo names."""
        remaining_tests = self._iter_tests("tests")
        tests = chain([next(remaining_tests, (SourceTest(), self._reader.root))], remaining_tests)
        return [
            (case, location)
            for test, location in tests
            for case in self._convert_test(test, location)
        ]

    def _iter_tests(self, key: str) -> Iterator[tuple[SourceTest, SourceLocation]]:
        reader = self._reader
        for entry, entry_location in list_entries(reader.config.get(key), reader.root / key):
            try:
                for raw_test, location in self._expand_entry(entry, entry_location):
                    yield (
                        reader.parse_model(
                            SourceTest, reader.resolve_ref(raw_test, location), location
                        ),
                        location,
                    )
            except ConversionError as reason:
                self.placeholder_assertions.append(
                    reader.record_unconverted(entry_location, key, reason)
                )

    def _expand_entry(
        self, entry: Any, location: SourceLocation
    ) -> Iterator[tuple[Any, SourceLocation]]:
        if isinstance(entry, dict) and isinstance(entry.get("path"), str):
            entry = entry["path"]
        if not isinstance(entry, str):
            yield entry, location
            return
        for path in self._reader.find_files(entry, location):
            if path.suffix in STRUCTURED_SUFFIXES:
                yield from list_entries(*self._reader.read_value(path))
            elif path.suffix == ".jsonl":
                yield from self._read_jsonl_tests(path)
            elif path.suffix == ".csv":
                yield from read_csv_tests(self._reader, path)
            else:
                raise ConversionError("Tests are read from CSV, JSON, JSONL and YAML files.")

    def _read_jsonl_tests(self, path: Path) -> Iterator[tuple[Any, SourceLocation]]:
        for row in read_raw_records(InputFile.from_path(path)):
            location = SourceLocation(str(path), line=row.line)
            if row.problems:
                raise self._reader.locate_error(location, row.problems)
            yield self._reader.normalize_value(row.value, location), location

    def _convert_test(self, test: SourceTest, location: SourceLocation) -> Iterator[Fields]:
        default, default_location = self._default_test
        options = (default.options or {}) | (test.options or {})
        unconverted = [
            *self._report_unsupported_keys(default, default_location),
            *self._report_unsupported_keys(test, location),
        ]
        should_expand = not options.get("disableVarExpansion")
        variable_values = self._expand_variables(
            default, default_location, should_expand, unconverted
        ) | self._expand_variables(test, location, should_expand, unconverted)
        self._case_count += math.prod(map(len, variable_values.values()))
        if self._case_count > MAX_TESTS:
            raise self._reader.locate_error(location, [_TOO_MANY_TESTS_PROBLEM])
        entries = (
            []
            if options.get("disableDefaultAsserts")
            else list_entries(default.checks, default_location / "assert")
        )
        entries += list_entries(test.checks, location / "assert")
        threshold = default.threshold if test.threshold is None else test.threshold
        metadata = drop_empty(description=test.description) | (default.metadata or {})
        for values in product(*variable_values.values()):
            variables, unresolved = self._resolve_variables(
                dict(zip(variable_values, values, strict=True)), location
            )
            converter = AssertionConverter(self._reader, self._providers, variables, options)
            checks = converter.convert_entries(entries)
            if threshold is not None:
                checks = [check | {"required": False} for check in checks]
            affixes = drop_empty(
                test_prefix=options.get("prefix"), test_suffix=options.get("suffix")
            )
            yield drop_empty(
                vars=variables | affixes,
                metadata=metadata | (test.metadata or {}),
                minimum_score=None if threshold is None else to_percent(threshold),
                assertions=[*checks, *unconverted, *unresolved],
                output=test.output,
            )

    def _report_unsupported_keys(
        self, test: SourceTest, location: SourceLocation
    ) -> Iterator[Fields]:
        # Under `options`, `provider` names the judge, which is supported.
        options = {key: value for key, value in (test.options or {}).items() if key != "provider"}
        for key in options.keys() - {*_UNSUPPORTED_TEST_KEYS, *_SUPPORTED_OPTIONS}:
            self._reader.add_note(location / "options" / key, "Is ignored.")
        for key in filter((options | (test.model_extra or {})).get, _UNSUPPORTED_TEST_KEYS):
            key_location = location / "options" / key if key in options else location / key
            yield self._reader.record_unconverted(
                key_location, key, "An Evalworks case has no equivalent setting."
            )

    def _expand_variables(
        self,
        test: SourceTest,
        location: SourceLocation,
        should_expand: bool,
        unconverted: list[Fields],
    ) -> dict[str, list[Any]]:
        """Return each variable's values. Append a placeholder to `unconverted` for each failure."""
        reader, location, variable_values = self._reader, location / "vars", {}
        try:
            variables = self._read_variables(test.vars, location)
        except ConversionError as reason:
            unconverted.append(reader.record_unconverted(location, "vars", reason))
            return {}
        for name, value in variables.items():
            has_multiple_values = (
                should_expand and isinstance(value, list) and value and isinstance(value[0], str)
            )
            try:
                values = value if has_multiple_values else [value]
                variable_values[name] = [
                    resolved_value
                    for item in values
                    for resolved_value in self._read_variable_value(item, location / name)
                ]
            except ConversionError as reason:
                unconverted.append(reader.record_unconverted(location / name, name, reason))
                variable_values[name] = [""]
        return variable_values

    def _read_variables(self, raw_variables: Any, vars_location: SourceLocation) -> Fields:
        reader = self._reader
        variables: Fields = {}
        for part, location in list_entries(
            reader.resolve_ref(raw_variables, vars_location), vars_location
        ):
            paths = reader.find_files(part, location) if isinstance(part, str) else []
            for mapping in [reader.read_value(path)[0] for path in paths] or [part]:
                if not isinstance(mapping, dict):
                    raise reader.build_error(
                        location, "Must be a mapping, or a file that contains one.", "not_mapping"
                    )
                variables |= mapping
        return variables

    def _read_variable_value(self, value: Any, location: SourceLocation) -> list[Any]:
        if isinstance(value, str) and value.startswith("package:"):
            raise ConversionError("It is code, which an import never runs.")
        if not is_file_reference(value):
            return [value]
        paths = self._reader.find_files(value, location)
        if any(path.suffix.lower() in _MEDIA_SUFFIXES for path in paths):
            raise ConversionError("Media files are not supported as variables.")
        return [to_text(self._reader.read_content(path)) for path in paths]

    def _resolve_variables(
        self, variables: Fields, location: SourceLocation
    ) -> tuple[Fields, list[Fields]]:
        """Resolve references between `variables` and strip one trailing newline from each.

        Return the variables, and placeholder assertions for those that could not be resolved.
        """
        unconverted = []
        for name, value in variables.items():
            if isinstance(value, str):
                try:
                    if has_template_logic(value) and "{{" in value:
                        raise ConversionError("Its value has template logic.")
                    for _ in range(5 if "{{" in value else 0):
                        value = render_template(value, variables)
                    variables[name] = value.removesuffix("\n")
                except ConversionError as reason:
                    unconverted.append(
                        self._reader.record_unconverted(location / "vars" / name, name, reason)
                    )
        return variables, unconverted


def is_config(raw_config: Fields) -> bool:
    return "cases" not in raw_config and not raw_config.keys().isdisjoint(_CONVERTED_KEYS[1:])


def convert_config(document: Document, path: Path) -> tuple[Fields, list[Problem]]:
    """Return the suite and the conversion notes. Raise if the config is invalid."""
    reader = ConfigReader(document, path.parent)
    providers = ProviderConverter(reader)
    prompts, unconverted = read_prompts(reader)
    key = "providers" if "providers" in reader.config else "targets"
    located_providers = providers.parse_providers(reader.config.get(key), reader.root / key)
    providers.has_tools = any(
        (provider.config or {}).get("tools") for provider, _ in located_providers
    )
    case_converter = CaseConverter(reader, providers)
    cases = case_converter.convert_tests()
    unconverted += [*case_converter.placeholder_assertions, *_report_other_keys(reader)]
    if any(name in case.get("vars", ()) for case, _ in cases for name in _AFFIX_VARIABLES):
        prompts = list(map(_add_affixes, prompts))
    if len(located_providers) * max(len(prompts), 1) > MAX_TARGETS:
        limit = f"{MAX_TARGETS} pairs of a provider and a prompt"
        raise reader.build_error(
            reader.root / key, f"Exceeds the limit of {limit}.", "too_many_targets"
        )
    targets = []
    if (
        prompts
        and located_providers
        and all(provider.id == "echo" for provider, _ in located_providers)
    ):
        cases = _record_echo_outputs(reader, cases, prompts)
    elif not all("output" in case for case, _ in cases):
        targets = _convert_targets(
            providers, located_providers or [(SourceProvider(id="none"), reader.root)], prompts
        )
        _fill_target_variables(reader, cases, targets)
    native_cases = [_extract_builtin_variables(case) for case, _ in cases]
    description = to_text(reader.config.get("description") or "").strip()
    suite = drop_empty(
        name=truncate_text(" ".join(description.split()), 200)
        or path.resolve().parent.name
        or "suite",
        providers=providers.servers,
        target=targets[0] if len(targets) == 1 else None,
        targets=targets if len(targets) > 1 else None,
        sampling=_convert_sampling(reader) if targets else None,
        assertions=_extract_shared_assertions(native_cases, unconverted),
        cases=native_cases,
    )
    return suite, reader.get_notes()


def _report_other_keys(reader: ConfigReader) -> list[Fields]:
    unconverted = []
    for key, value in reader.config.items():
        if key in _UNSUPPORTED_CONFIG_KEYS and value:
            unconverted.append(
                reader.record_unconverted(
                    reader.root / key, key, "An Evalworks suite has no equivalent section."
                )
            )
        elif key not in (*_CONVERTED_KEYS, *_UNSUPPORTED_CONFIG_KEYS, *_IGNORED_KEYS):
            reader.add_note(
                reader.root / key, f"Is ignored.{suggest_closest(key, _CONVERTED_KEYS)}"
            )
    return unconverted


def _convert_sampling(reader: ConfigReader) -> Fields | None:
    options = reader.config.get("evaluateOptions")
    repeat = options.get("repeat") if isinstance(options, dict) else None
    if not isinstance(repeat, int) or repeat < 2:
        return None
    if repeat > MAX_SAMPLES:
        location = reader.root / "evaluateOptions" / "repeat"
        message = f"Exceeds the limit of {MAX_SAMPLES} samples. Lower it."
        raise reader.build_error(location, message, "too_many_samples")
    return {"samples": repeat}


def _add_affixes(prompt: Prompt) -> Prompt:
    before, after = (f"{{{{{name}}}}}" for name in _AFFIX_VARIABLES)
    return replace(
        prompt, text=before + prompt.text + after, full_text=before + prompt.full_text + after
    )


def _record_echo_outputs(
    reader: ConfigReader, cases: LocatedCases, prompts: list[Prompt]
) -> LocatedCases:
    """Return `cases` with recorded outputs. The `echo` provider returns the rendered prompt."""
    if len(cases) * len(prompts) > MAX_TESTS:
        raise reader.locate_error(reader.root, [_TOO_MANY_TESTS_PROBLEM])
    echoed = []
    for number, prompt in enumerate(prompts, 1):
        prompt_metadata = {"prompt": prompt.label or number} if len(prompts) > 1 else {}
        for case, location in cases:
            try:
                output = render_template(prompt.full_text, case.get("vars", {}), default="")
            except ConversionError as reason:
                raise reader.build_error(location, str(reason), "too_long") from None
            labels = drop_empty(metadata=case.get("metadata", {}) | prompt_metadata)
            echoed.append((case | labels | {"output": case.get("output", output)}, location))
    return echoed


def _convert_targets(
    providers: ProviderConverter,
    located_providers: list[tuple[SourceProvider, SourceLocation]],
    prompts: list[Prompt],
) -> list[Fields]:
    targets = []
    for provider, location in located_providers:
        if not prompts:
            targets.append(
                providers.build_placeholder_target(provider, location, "No prompt was converted.")
            )
        for number, prompt in enumerate(prompts, 1):
            parts = [provider.name] if len(located_providers) > 1 else []
            parts += [prompt.label or f"prompt {number}"] if len(prompts) > 1 else []
            name = drop_empty(name=truncate_text(", ".join(parts), 150) or None)
            targets.append(name | providers.convert_target(provider, prompt, location))
    return deduplicate_names(targets)


def _fill_target_variables(
    reader: ConfigReader, cases: LocatedCases, targets: list[Fields]
) -> None:
    """Set every variable that `targets` use on each case. Nunjucks renders a missing one as ""."""
    templates = [target.get(key) for target in targets for key in ("prompt", "system", "body")]
    names = sorted(set(iter_placeholders(templates)))
    for case, location in cases:
        variables = case.setdefault("vars", {})
        for name in names:
            if (value := get_variable(name, variables)) is None and name not in _AFFIX_VARIABLES:
                reader.add_note(
                    location,
                    f"Has no {{{{{name}}}}}, so that is left blank in the prompt.",
                    "missing_variable",
                )
            variables[name] = "" if value is None else value
        if case.pop("output", None) is not None:
            reason = "A suite with a target cannot also hold recorded answers."
            placeholder = reader.record_unconverted(
                location / "providerOutput", "providerOutput", reason
            )
            case["assertions"] = [*case.get("assertions", ()), placeholder]


def _extract_builtin_variables(case: Fields) -> Fields:
    """Move the `input`, `expected` and `context` variables to the case's own fields."""
    variables = dict(case.get("vars", {}))
    builtin_fields: dict[str, Any] = {
        name: variables.pop(name) for name in BUILT_IN_VARIABLES if name in variables
    }
    if (context := builtin_fields.get("context")) is not None:
        builtin_fields["context"] = list(
            map(to_text, context if isinstance(context, list) else [context])
        )
    other_fields = {key: value for key, value in case.items() if key != "vars"}
    return builtin_fields | drop_empty(vars=variables) | other_fields


def _extract_shared_assertions(cases: list[Fields], unconverted: list[Fields]) -> list[Fields]:
    """Move the assertions that every case starts with to the suite, and deduplicate names."""
    shared_count = 0
    for column in zip(*(case.get("assertions", ()) for case in cases), strict=False):
        if len(cases) == 1 or any(to_hashable(check) != to_hashable(column[0]) for check in column):
            break
        shared_count += 1
    shared = deduplicate_names([*unconverted, *cases[0].get("assertions", [])[:shared_count]])
    for case in cases:
        case_assertions = deduplicate_names([*shared, *case.pop("assertions", [])[shared_count:]])[
            len(shared) :
        ]
        case |= drop_empty(assertions=case_assertions)
    return shared
