"""Forms for rating an item, for batches and for re-evaluating audits."""

from typing import Any

from django import forms
from django.db.models import QuerySet

from accounts.models import User
from accounts.permissions import Role
from dashboard.forms import ServiceForm
from engine.core.limits import MAX_NAME_CHARS, MAX_RATIONALE_CHARS
from review.models import Item, Review
from review.schemas import CONFIRM_SCORE, DISMISS_SCORE, RATINGS, ReviewInput
from review.services.batches import MAX_BATCH_SIZE
from runs.models import Run


class ItemForm(forms.Form):
    """The rating of one review item. The template renders the fields individually."""

    choice = forms.TypedChoiceField(coerce=int, error_messages={"required": "Choose one."})
    rationale = forms.CharField(
        max_length=MAX_RATIONALE_CHARS,
        widget=forms.Textarea({"rows": 2, "dir": "auto"}),
        error_messages={"required": "Enter a rationale."},
    )
    labels = forms.MultipleChoiceField(required=False, widget=forms.CheckboxSelectMultiple)
    # Whether the user was shown the conflicting ratings.
    settles = forms.BooleanField(required=False, widget=forms.HiddenInput)

    def __init__(self, data: Any, *, item: Item, labels: list[str]) -> None:
        super().__init__(data, prefix=f"item-{item.pk}")
        self.item = item
        option_labels = ["Confirm", "Dismiss"] if item.finding else map(str, RATINGS)
        self.options = [
            (str(number), option_label) for number, option_label in enumerate(option_labels, 1)
        ]
        self.fields["choice"].choices = self.options  # type: ignore[attr-defined]
        self.fields["labels"].choices = [(label, label) for label in labels]  # type: ignore[attr-defined]

    def build_entry(self) -> ReviewInput:
        item, data = self.item, self.cleaned_data
        return ReviewInput(
            assertion=item.assertion,
            finding=item.finding,
            rating=None if item.finding else data["choice"],
            score=(CONFIRM_SCORE, DISMISS_SCORE)[data["choice"] - 1] if item.finding else None,
            rationale=data["rationale"],
            labels=data["labels"],
            kind=Review.Kind.SETTLEMENT if data["settles"] else Review.Kind.RATING,
        )


class RunChoiceField(forms.ModelChoiceField):  # type: ignore[type-arg]
    def label_from_instance(self, run: Run) -> str:
        return f"{run.suite.name} · {run.short_key} · {run.created_at:%Y-%m-%d %H:%M} UTC"


class ReviewersForm(ServiceForm):
    reviewers = forms.ModelMultipleChoiceField(
        User.objects.filter(is_active=True, is_token=False)
        .exclude(role=Role.VIEWER)
        .order_by("username"),
        widget=forms.CheckboxSelectMultiple,
        error_messages={"required": "Choose at least one reviewer."},
    )
    requires_all_reviewers = forms.BooleanField(
        label="Every reviewer rates every answer",
        required=False,
        help_text="Otherwise they share the work. An editor settles a split on pass or fail.",
    )


class BatchForm(ReviewersForm):
    field_order = ["name", "run", "source", "size"]

    name = forms.CharField(max_length=MAX_NAME_CHARS)
    run = RunChoiceField(None, to_field_name="key", empty_label=None)
    source = forms.ChoiceField(
        label="Sample from",
        choices={
            "waiting": "The run's pending answers",
            "judged": "All of its judged cases, as a blind audit of the judge",
        },
        initial="waiting",
        widget=forms.RadioSelect,
    )
    size = forms.IntegerField(
        label="Size",
        min_value=1,
        max_value=MAX_BATCH_SIZE,
        initial=50,
        help_text="Sampled at random. If there are fewer answers, the batch has all of them.",
    )

    def __init__(self, data: Any, *, runs: QuerySet[Run], initial: dict[str, Any]) -> None:
        super().__init__(data, initial=initial)
        self.fields["run"].queryset = runs  # type: ignore[attr-defined]


class ReevaluationForm(ServiceForm):
    criteria = forms.CharField(
        widget=forms.Textarea({"rows": 3}), required=False, max_length=20_000
    )
    judge = forms.CharField(max_length=200, help_text="provider/model")
