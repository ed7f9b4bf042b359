"""Form fields that edit a stored value as text and preserve it if the text is unchanged."""

import json
import re
from collections.abc import Mapping
from typing import Any

from django import forms

from engine.core.template import get_sole_placeholder
from engine.core.text import format_quoted, sanitize_text, to_text
from suites.files.json_reader import parse_json

# Sentinel for a missing value, as distinct from null, "" and 0.
ABSENT: Any = type("Absent", (), {"__deepcopy__": lambda self, _: self})()

_NEWLINE_PATTERN = re.compile(r"\r\n?")
_PASSAGE_SEPARATOR_PATTERN = re.compile(r"^---[ \t]*$", re.MULTILINE)


def normalize_newlines(text: str) -> str:
    """Convert CRLF and CR to LF. Browsers submit every newline as CRLF."""
    return _NEWLINE_PATTERN.sub("\n", text)


def _is_single_line(value: Any) -> bool:
    return isinstance(value, str) and value.strip().splitlines() == [value]


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, indent=2)


class StoredValueField(forms.Field):
    """A text field. If `can_format` rejects `original`, it is displayed and parsed as JSON."""

    rows = 1
    hint = ""

    def __init__(self, original: Any = ABSENT, *, rows: int | None = None, **kwargs: Any) -> None:
        self.original = original
        self.as_json = original is not ABSENT and not self.can_format(original)
        initial_text = (
            ""
            if original is ABSENT
            else (format_json if self.as_json else self.format_value)(original)
        )
        hint = "As JSON." if self.as_json else self.hint
        kwargs["help_text"] = f"{kwargs.get('help_text') or ''} {hint}".strip()
        attrs: dict[str, Any] = {
            "dir": "auto",
            "placeholder": kwargs.pop("placeholder", "") or False,
        }
        if self.as_json or isinstance(self, JsonValueField):
            attrs |= {"class": "mono", "spellcheck": "false"}
        line_count = normalize_newlines(initial_text).count("\n") + 1 + len(initial_text) // 120
        if (rows or self.rows) > 1 or normalize_newlines(initial_text).count("\n"):
            attrs["rows"] = min(max(rows or self.rows, line_count), 18)
        widget = forms.Textarea(attrs) if "rows" in attrs else forms.TextInput(attrs)
        super().__init__(**{"required": False, "widget": widget, "initial": initial_text, **kwargs})

    def can_format(self, value: Any) -> bool:
        return isinstance(value, str)

    def format_value(self, value: Any) -> str:
        return str(value)

    def parse_text(self, text: str) -> Any:
        """Return the value for `text`. Raise ValueError if it is invalid."""
        original_text = self.original if isinstance(self.original, str) else ""
        # An accidental trailing newline is invisible, but an assertion would match against it.
        text = text if original_text.endswith("\n") else text.rstrip("\n") or text
        return (
            text.replace("\n", "\r\n")
            if 0 < original_text.count("\r\n") == original_text.count("\n")
            else text
        )

    def clean(self, value: Any) -> Any:
        text = normalize_newlines(sanitize_text(value or ""))
        if text == normalize_newlines(self.initial):
            return self.original
        if not text or (text.isspace() and (self.as_json or type(self) is not StoredValueField)):
            return ABSENT
        try:
            return parse_json(text) if self.as_json else self.parse_text(text)
        except ValueError as error:
            raise forms.ValidationError(str(error), code="invalid_format") from None


class StrippedTextField(StoredValueField):
    """A name or URL. Leading and trailing whitespace, common in pasted text, is stripped."""

    def parse_text(self, text: str) -> Any:
        return text.strip()


class NumberField(StrippedTextField):
    """Passes its text to the pydantic class, so forms and files parse numbers identically."""

    def widget_attrs(self, widget: forms.Widget) -> dict[str, Any]:
        return {"inputmode": "decimal"}

    def can_format(self, value: Any) -> bool:
        return True

    def format_value(self, value: Any) -> str:
        return str(value).removesuffix(".0")


class JsonValueField(StoredValueField):
    rows = 2
    hint = "As JSON."

    def can_format(self, value: Any) -> bool:
        return True

    def format_value(self, value: Any) -> str:
        return format_json(value)

    def parse_text(self, text: str) -> Any:
        return text.strip() if get_sole_placeholder(text.strip()) else parse_json(text)


class LinesField(StoredValueField):
    rows = 2
    hint = "One per line."

    def can_format(self, value: Any) -> bool:
        return isinstance(value, list) and value != ["[]"] and all(map(_is_single_line, value))

    def format_value(self, value: Any) -> str:
        return "\n".join(value) or "[]"

    def parse_text(self, text: str) -> Any:
        return [] if text.strip() == "[]" else split_nonblank_lines(text)


def split_nonblank_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


class PassagesField(StoredValueField):
    rows = 3
    hint = "Put a line of --- between passages."

    def can_format(self, value: Any) -> bool:
        is_text_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return is_text_list and self._split_passages(
            normalize_newlines(self.format_value(value))
        ) == list(map(normalize_newlines, value))

    def format_value(self, value: Any) -> str:
        return "\n---\n".join(value)

    def parse_text(self, text: str) -> Any:
        originals = () if self.original is ABSENT else self.original
        originals_by_text = {normalize_newlines(passage): passage for passage in originals}
        return [originals_by_text.get(passage, passage) for passage in self._split_passages(text)]

    def _split_passages(self, text: str) -> list[str]:
        return [part.strip("\n") for part in _PASSAGE_SEPARATOR_PATTERN.split(text) if part.strip()]


class KeyValueField(StoredValueField):
    """One `name: value` pair per line. New values are strings; unchanged ones keep their type."""

    rows = 2
    hint = "One `name: value` per line."

    def can_format(self, value: Any) -> bool:
        return isinstance(value, dict) and all(
            _is_single_line(key)
            and not re.search(r":\s|:$|^\{", key)
            and _is_single_line(to_text(item))
            for key, item in value.items()
        )

    def format_value(self, value: Any) -> str:
        return "\n".join(f"{key}: {to_text(item)}" for key, item in value.items())

    def parse_text(self, text: str) -> Any:
        if text.lstrip().startswith("{"):
            return parse_json(text)
        original_pairs, pairs = {} if self.original is ABSENT else self.original, {}
        for line in split_nonblank_lines(text):
            key, colon, item = (
                part.strip() for part in line.partition(": " if ": " in line else ":")
            )
            if not (key and colon):
                raise ValueError(f"{format_quoted(line)} is not a pair. Write it as name: value.")
            if key in pairs:
                raise ValueError(f"{format_quoted(key)} is a duplicate key. Remove one.")
            pairs[key] = (
                original_pairs[key]
                if key in original_pairs and to_text(original_pairs[key]) == item
                else item
            )
        return pairs


class StoredBooleanField(forms.BooleanField):
    def __init__(self, original: Any = ABSENT, *, default: bool = False, **kwargs: Any) -> None:
        self.original = original
        super().__init__(initial=default if original is ABSENT else original, **kwargs)
        self.required = False

    def clean(self, value: Any) -> Any:
        return self.original if (is_checked := super().clean(value)) == self.initial else is_checked


class StoredChoiceField(forms.ChoiceField):
    """`options` maps each value to its label. `blank` is the label of the empty choice."""

    def __init__(
        self, original: Any, options: Mapping[Any, str], *, blank: str = "", **kwargs: Any
    ) -> None:
        self.original = original
        self._values = {to_text(value): value for value in options}
        choices = [(to_text(value), label) for value, label in options.items()]
        initial = "" if original is ABSENT else to_text(original)
        super().__init__(choices=[("", blank)] * bool(blank) + choices, initial=initial, **kwargs)

    def clean(self, value: Any) -> Any:
        return self._values.get(super().clean(value), ABSENT)


class StoredMultipleChoiceField(forms.MultipleChoiceField):
    widget = forms.CheckboxSelectMultiple

    def __init__(self, original: Any, options: list[str], *, default: Any, **kwargs: Any) -> None:
        self.original = original
        initial = default if original is ABSENT else original
        super().__init__(
            choices=[(option, option) for option in options], initial=initial, **kwargs
        )

    def clean(self, value: Any) -> Any:
        selected = super().clean(value)
        return self.original if set(selected) == set(self.initial or ()) else selected
