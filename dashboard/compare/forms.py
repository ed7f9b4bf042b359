"""Forms that start a matrix or a pairwise judgement."""

from collections.abc import Mapping
from typing import Any

from django import forms

from accounts.models import User
from dashboard.forms import ServiceForm
from dashboard.runs.forms import NewRunForm, get_default_judge, list_prompt_choices
from dashboard.runs.presenters import build_estimate_context
from engine.core.exceptions import ApplicationError
from engine.core.limits import MAX_NAME_CHARS, MAX_TARGETS
from engine.core.spec import validate_model
from engine.judges.pairwise import DEFAULT_CRITERIA
from runs.comparisons.comparison import Comparison
from runs.comparisons.pairwise import (
    MAX_CRITERIA_CHARS,
    PairwiseOptions,
    estimate_pairwise,
    get_failure_reason,
    run_pairwise_judgement,
)
from runs.preflight.overrides import RunOverrides
from runs.preflight.probes import PROBE_TIMEOUT_SECONDS, acquire_probe_slot
from suites.models import RegisteredTarget, Suite

# The number of pairs is limited because they are judged within the request.
MAX_JUDGED_PAIRS, PAIRWISE_PAGE_SIZE = 50, 10


class MatrixForm(ServiceForm):
    models = forms.CharField(
        required=False,
        max_length=MAX_TARGETS * MAX_NAME_CHARS,
        widget=forms.Textarea({"rows": 4, "class": "mono", "spellcheck": "false"}),
        help_text="One provider/model per line. Each runs with every selected prompt.",
    )
    prompts = forms.TypedMultipleChoiceField(
        label="Prompt versions",
        required=False,
        coerce=int,
        widget=forms.CheckboxSelectMultiple,
        help_text="Defaults to the suite's current prompt.",
    )
    targets = forms.MultipleChoiceField(
        label="Registered targets", required=False, widget=forms.CheckboxSelectMultiple
    )
    limit = NewRunForm.base_fields["limit"]
    max_cost_usd = NewRunForm.base_fields["max_cost_usd"]

    def __init__(self, suite: Suite, data: Mapping[str, Any] | None = None) -> None:
        model = (suite.plan.get("target") or {}).get("model")
        super().__init__(data, initial={"models": model})
        target_choices = RegisteredTarget.objects.values_list("name", "name")
        for name, choices in (
            ("prompts", list_prompt_choices(suite)),
            ("targets", list(target_choices)),
        ):
            field = self.fields[name]
            assert isinstance(field, forms.ChoiceField)
            field.choices = choices
            if not choices:
                del self.fields[name]
        self.fields["limit"].widget.attrs["placeholder"] = f"All {suite.case_set.count:,} cases"
        self.fields["max_cost_usd"].help_text = "For all the runs, divided equally."

    def clean(self) -> None:
        if self.cleaned_data.get("prompts") and self.cleaned_data.get("models") == "":
            self.add_error("models", "Enter a model for the selected prompts.")

    def get_overrides_by_name(self) -> dict[str, dict[str, Any]]:
        data = self.cleaned_data
        overrides_by_name: dict[str, dict[str, Any]] = {}
        for model in filter(None, map(str.strip, data["models"].splitlines())):
            for version in data.get("prompts") or [None]:
                name = f"{model}, prompt v{version}" if version else model
                overrides_by_name[name] = {"model": model, "prompt_version": version}
        return overrides_by_name | {
            f"Registered: {name}": {"target": name} for name in data.get("targets", ())
        }

    def build_variants(self) -> dict[str, RunOverrides]:
        """Return the overrides of a valid form, by variant name. May raise InvalidInputError."""
        data, overrides_by_name = self.cleaned_data, self.get_overrides_by_name()
        shared_overrides = {
            "limit": data["limit"],
            "options": {"max_cost_usd": data["max_cost_usd"]},
        }
        return {
            name: validate_model(RunOverrides, overrides | shared_overrides)
            for name, overrides in overrides_by_name.items()
        }


class PairwiseForm(ServiceForm):
    criteria = forms.CharField(max_length=MAX_CRITERIA_CHARS, initial=DEFAULT_CRITERIA)
    judge = forms.CharField(
        label="Judge model",
        max_length=MAX_NAME_CHARS,
        widget=forms.TextInput({"placeholder": "provider/model", "spellcheck": "false"}),
    )
    limit = forms.IntegerField(label="Pairs", min_value=1, max_value=MAX_JUDGED_PAIRS, initial=20)

    def __init__(self, comparison: Comparison, data: Mapping[str, Any] | None = None) -> None:
        super().__init__(data, initial={"judge": get_default_judge(comparison.run.plan)})
        self._comparison = comparison

    def run_judge(self, user: User) -> bool:
        """Call the judge and return whether it succeeded. Failures are added as form errors."""
        if not self.is_valid():
            return False
        try:
            with acquire_probe_slot():
                judgement = run_pairwise_judgement(
                    comparison=self._comparison,
                    options=validate_model(PairwiseOptions, self.cleaned_data),
                    user=user,
                    timeout_seconds=PROBE_TIMEOUT_SECONDS,
                )
        except ApplicationError as error:
            self.add_problems(error.problems)
            return False
        if get_failure_reason(judgement.result):
            self.add_error(None, judgement.result["sentence"])
        return not self.errors

    def get_estimate_context(self) -> dict[str, Any]:
        """Return the context for runs/estimate.html, from the bound or else the initial values."""
        values = {field.name: field.value() for field in self}
        form = PairwiseForm(self._comparison, values)
        return build_estimate_context(
            form,
            lambda: estimate_pairwise(
                comparison=self._comparison,
                options=validate_model(PairwiseOptions, form.cleaned_data),
            ),
        )
