"""The form of the policy editor."""

from typing import Any

from django import forms

from dashboard.fields import normalize_newlines
from dashboard.shortcuts import parse_version_number

MAX_NOTE_CHARS = 2000


class DraftForm(forms.Form):
    """Validates only `note`. `build_draft_context` reports the problems in `definition`."""

    definition = forms.CharField(required=False, strip=False)
    based_on = forms.IntegerField(required=False, widget=forms.HiddenInput({"data-version": True}))
    note = forms.CharField(
        required=False,
        max_length=MAX_NOTE_CHARS,
        widget=forms.Textarea({"rows": 2, "placeholder": "Why this change?"}),
    )

    @property
    def text(self) -> str:
        # A carriage return would shift the line numbers in error messages.
        return normalize_newlines(self["definition"].value() or "")

    @property
    def base_version(self) -> int:
        """The version that the draft is based on, or 0, which conflicts with any version."""
        return parse_version_number(self["based_on"].value())

    def copy_with(self, **values: Any) -> DraftForm:
        """Return a form with the same input, except for the fields in `values`."""
        data = {
            "definition": self.text,
            "based_on": self.base_version,
            "note": self["note"].value(),
        }
        return DraftForm(data | values)
