"""The forms of the evaluators page."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from django import forms

from dashboard import fields
from dashboard.fields import ABSENT
from dashboard.forms import AssertionForm, ServiceForm, SpecForm
from engine.core.exceptions import ApplicationError, Problem
from runs.preflight.probes import AssertionProbe, try_assertion
from suites.files.json_reader import parse_json

_JSON_LIST_PATTERN = re.compile(r'\s*\[\s*(?:[{"]|\]\s*\Z)')


class _VersionInput(forms.HiddenInput):
    def __init__(self) -> None:
        super().__init__({"data-version": True})


class DefaultsForm(ServiceForm):
    judge = forms.CharField(
        label="Default judge",
        required=False,
        help_text="provider/model. Used by suites that set no judge.",
        widget=forms.TextInput({"placeholder": "openai/gpt-6-luna", "spellcheck": "false"}),
    )
    pii = forms.BooleanField(
        label="Detect personal data",
        required=False,
        help_text="A card number or SSN blocks the run. An email or phone number is a warning.",
    )
    false_confirmation = forms.BooleanField(
        label="Detect false confirmations",
        required=False,
        help_text="A claimed action blocks the run if the trace has no matching tool call.",
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for field in self.fields.values():
            field.show_hidden_initial = True
            field.hidden_widget = _VersionInput

    def locate_problem(self, problem: Problem) -> tuple[str | None, str]:
        return "judge", problem.message

    def get_edits(self) -> dict[str, Any]:
        """Return the fields that this user changed. Another admin may have changed the rest."""
        unedited = {name for name in self.fields if f"initial-{name}" in self.data}
        unedited -= set(self.changed_data)
        return {name: value for name, value in self.cleaned_data.items() if name not in unedited}


class _ContextField(fields.PassagesField):
    hint = 'Put a line of --- between passages, or give JSON: [{"id": "a", "text": "…"}].'

    def parse_text(self, text: str) -> Any:
        return parse_json(text) if _JSON_LIST_PATTERN.match(text) else super().parse_text(text)


class ProbeCaseForm(SpecForm):
    """The answer to evaluate, and the other case fields that an assertion can read."""

    def __init__(self, data: Any = None, *, original: Mapping[str, Any] = {}) -> None:
        super().__init__(data, prefix="case")

        def add_case_field(
            name: str, field_class: type[fields.StoredValueField], label: str, **kwargs: Any
        ) -> None:
            self.add_field((name,), field_class(original.get(name, ABSENT), label=label, **kwargs))

        add_case_field("output", fields.StoredValueField, "Answer", rows=4, required=True)
        add_case_field("input", fields.StoredValueField, "Input", rows=2)
        add_case_field("expected", fields.StoredValueField, "Expected answer", rows=2)
        add_case_field("context", _ContextField, "Context")
        trace_example = '{"spans": [{"tool_name": "search", "status": "ok"}]}'
        add_case_field("trace", fields.JsonValueField, "Trace", placeholder=trace_example)
        add_case_field("latency_ms", fields.NumberField, "Latency (ms)")
        add_case_field("cost_usd", fields.NumberField, "Cost (USD)")
        add_case_field("vars", fields.KeyValueField, "Variables")

    @property
    def text_fields(self) -> list[forms.BoundField]:
        return self.select_fields("input", "expected", "context")

    @property
    def has_extra_values(self) -> bool:
        extra_fields = self.select_fields("trace", "latency_ms", "cost_usd", "vars")
        return any(field.errors or field.value() for field in extra_fields)


def build_assertion_form(
    type_name: str, data: Any = None, original: Mapping[str, Any] | None = None
) -> AssertionForm:
    """Build an assertion form without the fields that apply only in a run."""
    run_only_fields = ("name", "weight", "required", "when", "reviewers", "labels")
    return AssertionForm(
        type_name, data, original=original, skip=run_only_fields, prefix="assertion"
    )


def run_submitted_probe(
    assertion_form: AssertionForm, case_form: ProbeCaseForm
) -> AssertionProbe | None:
    """Run the assertion on the case. On invalid input, add form errors and return None."""
    if assertion_form.errors or case_form.errors:
        return None
    try:
        raw_config = {"type": assertion_form.type.name, **assertion_form.get_raw_config()}
        return try_assertion(assertion=raw_config, case=case_form.get_raw_config())
    except ApplicationError as error:
        assertion_form.add_problems(_select_problems_under("assertion", error.problems))
        case_form.add_problems(_select_problems_under("case", error.problems))
        case_form.add_problems(problem for problem in error.problems if not problem.path)
        return None


def _select_problems_under(root: str, problems: Iterable[Problem]) -> list[Problem]:
    return [
        replace(problem, path=problem.path[1:])
        for problem in problems
        if problem.path[:1] == (root,)
    ]
