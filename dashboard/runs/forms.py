"""Forms that start, regrade, resume, filter and delete runs."""

from collections.abc import Mapping
from datetime import UTC, datetime, time
from typing import Any

from django import forms
from django.http import QueryDict

from dashboard.forms import REGISTERED_PREFIX, ServiceForm
from engine.core.cases import normalize_key, normalize_value
from engine.core.exceptions import Problem
from engine.core.formatting import format_cost
from engine.core.limits import MAX_CASES, MAX_NAME_CHARS, MAX_SAMPLES
from engine.core.settings import Options
from engine.core.spec import validate_model
from engine.core.text import format_quoted, truncate_text
from engine.core.usage import FIXED_POINT_SCALE
from runs.models import EvaluatorSettings, Run
from runs.plans import get_judge_model
from runs.preflight.overrides import RunOverrides
from runs.services.runs import is_cost_limit_reached
from suites.models import RegisteredTarget, Suite

_MODEL_CHOICE = "model"
_MAX_PROMPT_CHOICES = 100
_MAX_COST_USD = 1e6


def _build_model_field(label: str) -> forms.CharField:
    attrs = {"list": "models", "autocomplete": "off", "spellcheck": "false"}
    widget = forms.TextInput(attrs | {"placeholder": "provider/model"})
    return forms.CharField(label=label, required=False, max_length=MAX_NAME_CHARS, widget=widget)


class NewRunForm(ServiceForm):
    target = forms.ChoiceField(required=False)
    model = _build_model_field("Model")
    prompt_version = forms.TypedChoiceField(required=False, coerce=int, empty_value=None)
    judge = _build_model_field("Judge model")
    samples = forms.IntegerField(
        label="Samples per case", required=False, min_value=1, max_value=MAX_SAMPLES
    )
    reducer = forms.ChoiceField(
        label="Samples that must pass",
        required=False,
        choices=[
            ("", "Suite default"),
            ("all", "All"),
            ("majority", "Majority"),
            ("any", "At least one"),
        ],
    )
    metadata = forms.CharField(
        label="Metadata filter",
        required=False,
        max_length=10_000,
        widget=forms.Textarea({"rows": 2, "class": "mono", "placeholder": "key=value"}),
        help_text="One per line. A case must match all of them.",
    )
    limit = forms.IntegerField(label="Case limit", required=False, min_value=1, max_value=MAX_CASES)
    concurrency = forms.IntegerField(
        label="Concurrency", required=False, min_value=1, max_value=1024
    )
    max_cost_usd = forms.FloatField(
        label="Cost limit (USD)", required=False, min_value=0, max_value=_MAX_COST_USD
    )
    reuse = forms.BooleanField(
        label="Reuse identical calls from earlier runs",
        required=False,
        help_text="Reused calls are free. The gate uses their original cost and latency.",
    )

    def __init__(
        self,
        suite: Suite,
        data: Mapping[str, Any] | None = None,
        initial: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(data, initial=initial)
        plan = suite.plan
        self._target_choices = _list_target_choices(suite)
        self._set_choices("target", self._target_choices)
        self._set_choices(
            "prompt_version", [("", "The suite's current prompt"), *list_prompt_choices(suite)]
        )
        placeholders = {
            "judge": get_default_judge(plan) or "provider/model",
            "samples": (plan.get("sampling") or {}).get("samples", 1),
            "limit": f"All {suite.case_set.count:,}",
            "concurrency": Options().concurrency,
            "max_cost_usd": "None",
        }
        for name, value in placeholders.items():
            self.fields[name].widget.attrs["placeholder"] = value

    def _set_choices(self, name: str, choices: list[tuple[str, str]]) -> None:
        field = self.fields[name]
        assert isinstance(field, forms.ChoiceField)
        field.choices = choices

    def get_default_data(self) -> dict[str, Any]:
        """Return the data that a browser would submit for the unedited form."""
        return {"target": self._target_choices[0][0], **self.initial}

    def clean_model(self) -> str | None:
        if self.cleaned_data.get("target") != _MODEL_CHOICE:
            return None
        if not (model := str(self.cleaned_data["model"])):
            raise forms.ValidationError(
                "Enter a model, such as openai/gpt-6-luna.", code="required"
            )
        return model

    def clean_metadata(self) -> dict[str, str]:
        metadata: dict[str, str] = {}
        for line in filter(str.strip, self.cleaned_data["metadata"].splitlines()):
            key, equals, value = (part.strip() for part in line.partition("="))
            if not (key and equals) or normalize_key(key) in map(normalize_key, metadata):
                raise forms.ValidationError(
                    f"{format_quoted(line)}: Write key=value, once for each key.",
                    code="invalid_format",
                )
            metadata[key] = value
        return metadata

    def build_overrides(self) -> RunOverrides:
        """Return the run overrides of a valid form. May raise InvalidInputError."""
        values = {
            name: value for name, value in self.cleaned_data.items() if value not in ("", None)
        }
        target = values.pop("target", "")
        if target.startswith(REGISTERED_PREFIX):
            values["target"] = target.removeprefix(REGISTERED_PREFIX)
        options = {name: values.pop(name) for name in Options.model_fields if name in values}
        return validate_model(RunOverrides, values | {"options": options})

    def locate_problem(self, problem: Problem) -> tuple[str | None, str]:
        names = [str(step) for step in problem.path if step in self.fields]
        if problem.case or not names:
            return None, str(problem)
        # The field "model" is only the target's, and is hidden unless "Another model" is chosen.
        is_other_model = names[0] == "judge" or self.data.get("target") != _MODEL_CHOICE
        return names[0 if names[-1] == "model" and is_other_model else -1], problem.message


def get_initial_values(run: Run) -> dict[str, Any]:
    """Return NewRunForm values that repeat `run`. A regrade inherits its source run's overrides."""
    overrides, source = dict(run.overrides), run
    while parent_run := Run.objects.filter(key=source.regraded_from).first():
        overrides, source = parent_run.overrides | overrides, parent_run
    if "model" in overrides:
        overrides["target"] = _MODEL_CHOICE
    elif "target" in overrides:
        overrides["target"] = REGISTERED_PREFIX + overrides["target"]
    metadata = overrides.get("metadata", {})
    overrides["metadata"] = "\n".join(
        f"{key}={normalize_value(value)}" for key, value in metadata.items()
    )
    options = Options.model_validate(run.options).model_dump(exclude_defaults=True)
    return {
        name: value
        for name, value in (overrides | options).items()
        if name in NewRunForm.base_fields
    }


def get_default_judge(plan: Mapping[str, Any]) -> str:
    """Return the judge of `plan`, or else the server's default, or "" if there is none."""
    return (plan.get("judge") or {}).get("model") or EvaluatorSettings.load().judge


def find_python_section(suite: Suite) -> str:
    """Return the plan section that only the CLI can run: "assertions", "target" or "".

    With "target", the dashboard can still run the suite against another target.
    """
    if any(assertion["type"] == "python" for assertion in suite.plan.get("assertions") or ()):
        return "assertions"
    return "target" if "python" in (suite.plan.get("target") or {}) else ""


def _list_target_choices(suite: Suite) -> list[tuple[str, str]]:
    target = suite.plan.get("target") or {}
    suite_label = target.get("model", "its HTTP target" if "url" in target else "recorded answers")
    registered_names = RegisteredTarget.objects.values_list("name", flat=True)
    return [
        *([] if "python" in target else [("", f"Suite default: {suite_label}")]),
        (_MODEL_CHOICE, "Another model"),
        *((REGISTERED_PREFIX + name, f"Registered: {name}") for name in registered_names),
    ]


def list_prompt_choices(suite: Suite) -> list[tuple[str, str]]:
    versions = suite.prompts.values_list("number", "note")[:_MAX_PROMPT_CHOICES]
    return [
        (str(number), f"v{number}: {truncate_text(note, 60)}" if note else f"v{number}")
        for number, note in versions
    ]


class RegradeForm(ServiceForm):
    judge = _build_model_field("Judge model")

    def __init__(self, run: Run, data: Mapping[str, Any] | None) -> None:
        self._override, suite_judge = run.overrides.get("judge"), get_default_judge(run.suite.plan)
        self._default = self._override or suite_judge
        super().__init__(data, initial={"judge": self._default})
        run_judge = get_judge_model(run)
        self.fields["judge"].help_text = (
            f"This run's judge: {run_judge or 'none'}. The suite's judge: {suite_judge or 'none'}. "
            "An assertion that names its own judge keeps it."
        )

    def clean_judge(self) -> str | None:
        """Return the entered judge if it was changed, otherwise the run's override, if any."""
        judge = self.cleaned_data["judge"]
        return self._override if judge in ("", self._default) else str(judge)

    def locate_problem(self, problem: Problem) -> tuple[str | None, str]:
        is_judge_problem = "judge" in problem.path and not problem.case
        return ("judge", problem.message) if is_judge_problem else (None, str(problem))


class CostLimitForm(forms.Form):
    max_cost_usd = forms.FloatField(
        label="New cost limit (USD)",
        min_value=0,
        max_value=_MAX_COST_USD,
        widget=forms.NumberInput({"autofocus": True}),
        help_text="For the whole run, including its cost so far.",
    )

    def __init__(self, run: Run, data: QueryDict | None) -> None:
        super().__init__(data)
        self._run = run

    def clean_max_cost_usd(self) -> float:
        limit: float = self.cleaned_data["max_cost_usd"]
        if is_cost_limit_reached(self._run, limit):
            spent_usd = self._run.cost_picousd / FIXED_POINT_SCALE
            raise forms.ValidationError(
                f"Must be more than the {format_cost(spent_usd)} already spent.",
                code="cost_limit_reached",
            )
        return limit


class RunFilterForm(forms.Form):
    suite = forms.UUIDField(required=False)
    status = forms.ChoiceField(
        required=False,
        choices=[(status, status.capitalize()) for status in ("passed", "failed", "unavailable")],
    )
    state = forms.ChoiceField(required=False, choices=Run.State.choices)
    branch = forms.CharField(required=False, strip=False, max_length=MAX_NAME_CHARS)


class DeleteOldRunsForm(forms.Form):
    before = forms.DateField(
        label="Started before",
        widget=forms.DateInput({"type": "date"}),
        help_text="From midnight UTC. Runs of that day are kept.",
    )
    suite = forms.ModelChoiceField(
        Suite.objects.only("name").order_by("name"), required=False, empty_label="All suites"
    )

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.fields["suite"].label_from_instance = lambda suite: suite.name  # type: ignore[attr-defined]

    def get_filter_arguments(self) -> dict[str, Any]:
        cutoff = datetime.combine(self.cleaned_data["before"], time(), UTC)
        return {"cutoff": cutoff, "suite": self.cleaned_data["suite"]}
