"""Forms for a suite's settings, cases, prompts and case file uploads."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from django import forms

from dashboard import fields
from dashboard.fields import ABSENT
from dashboard.forms import REGISTERED_PREFIX, FormOrigin, SpecForm, resolve_scalars
from engine.core.cases import RECORDED_FIELDS, normalize_key
from engine.core.exceptions import ApplicationError, InvalidValueError
from engine.core.images import list_images, to_data_url
from engine.core.limits import MAX_IMAGE_BYTES
from engine.core.settings import ReviewSettings, Sampling
from engine.core.spec import validate_model
from engine.core.template import iter_placeholders
from engine.core.text import format_quoted
from engine.detectors.scanner import DetectorSettings
from engine.plan import Case, Plan
from engine.providers.settings import JudgeSettings
from engine.targets.model import ModelTarget
from suites.etags import compute_etag
from suites.files.columns import CASE_FIELDS, IGNORE_COLUMN, Column, parse_heading
from suites.files.images import validate_image
from suites.files.validators import BUILT_IN_VARIABLES
from suites.models import PromptVersion, RegisteredTarget, Suite
from suites.preview import CaseFilePreview
from suites.services.suites import (
    FILE_TARGET,
    MODEL_OPTIONS,
    SETTING_NAMES,
    NewPrompt,
    get_model_target,
)
from suites.suite_file import SuiteHeader
from suites.validators import list_provider_names

_MAX_VARIABLE_FIELDS = 50
_MAIN_CASE_FIELDS = ("id", "input", "var", "vars", "expected", "context", "metadata")
_DETECTOR_LABELS = {"pii": "Personal data", "false_confirmation": "False confirmations"}

# Further columns get no field, and are mapped by their headings.
MAX_MAPPED_COLUMNS = 200
_CASE_PLACEHOLDERS = {
    "messages": '[{"role": "user", "content": "Hello"}]',
    "turns": '[{"user": "Hello"}, {"user": "Cancel my order", "assertions": []}]',
    "assertions": '[{"type": "contains", "value": "30 days"}]',
    "tool_results": '{"find_order": {"status": "shipped"}}',
    "output_context": '["A retrieved text"]',
    "trace": '{"spans": [{"tool_name": "refund"}]}',
}


def _describe_duplicate_key(metadata: Any, original: Any) -> str | None:
    """Return an error if two `metadata` keys normalize equally, unless `original` has both."""
    stored = original.get("metadata") if isinstance(original, dict) else None
    stored_keys = set(stored) if isinstance(stored, dict) else set()
    spellings: dict[str, str] = {}
    for key in metadata if isinstance(metadata, dict) else ():
        first = spellings.setdefault(normalize_key(key), key)
        if first != key and not {first, key} <= stored_keys:
            keys = f"{format_quoted(first)} and {format_quoted(key)}"
            return f"{keys} are the same metadata key. Remove one."
    return None


class JsonCaseForm(SpecForm):
    def __init__(self, original: Any, data: Any = None) -> None:
        super().__init__(data)
        self._original = original
        case_field = fields.JsonValueField(
            original or {"input": ""}, rows=14, label="The case", required=True
        )
        case_field.help_text = f"As JSON, with any of: {', '.join(Case.model_fields)}."
        self.add_field((), case_field, "case")

    def clean(self) -> None:
        case = self.cleaned_data.get("case")
        metadata = case.get("metadata") if isinstance(case, dict) else None
        if error := _describe_duplicate_key(metadata, self._original):
            self.add_error("case", error)

    def get_case(self) -> Any:
        return None if (case := self.cleaned_data["case"]) is ABSENT else case


class CaseForm(SpecForm):
    def __init__(
        self,
        plan: Mapping[str, Any],
        original: Any,
        data: Any = None,
        files: Any = None,
        *,
        is_new: bool = False,
    ) -> None:
        super().__init__(data, files=files)
        self._original, self._scores_outputs = original or {}, not plan.get("target")
        self.add_model_fields(Case, original, skip=("vars", "context"))
        self._add_variable_fields(plan)
        self._add_image_fields()
        context_field = fields.PassagesField(
            self._original.get("context", ABSENT),
            label="Context",
            help_text=Case.model_fields["context"].description,
        )
        self.add_field(("context",), context_field)
        if is_new:
            self.fields["id"].required = False
            self.fields["id"].help_text = "Identifies the case across runs. Generated if empty."
        for name, example in _CASE_PLACEHOLDERS.items():
            self.fields[name].widget.attrs["placeholder"] = example

    def _add_variable_fields(self, plan: Mapping[str, Any]) -> None:
        """Add a field per variable of the case or the plan, and one field for any others."""
        stored_variables = self._original.get("vars")
        used_names = iter_placeholders([plan.get("target"), plan.get("assertions")])
        names = list(
            dict.fromkeys(
                [
                    *(stored_variables or ()),
                    *(name for name in used_names if name not in BUILT_IN_VARIABLES),
                ]
            )
        )
        other_variables = (
            ABSENT if stored_variables is None or stored_variables else stored_variables
        )
        if len(names) > _MAX_VARIABLE_FIELDS:
            names, other_variables = [], ABSENT if stored_variables is None else stored_variables
        for name in names:
            variable_field = fields.StoredValueField(
                (stored_variables or {}).get(name, ABSENT), rows=2, label=f"{{{{{name}}}}}"
            )
            self.add_field(("vars", name), variable_field, f"var-{compute_etag(name)}")
        label = "Other variables" if names else "Variables"
        self.add_field(
            ("vars",),
            fields.KeyValueField(other_variables, label=label, help_text="Values for {{name}}."),
        )

    def _add_image_fields(self) -> None:
        self.fields["image"] = forms.FileField(
            required=False,
            label="Image file",
            help_text=f"PNG, JPEG, GIF or WebP, up to {MAX_IMAGE_BYTES // 10**6} MB.",
            widget=forms.FileInput({"accept": "image/png,image/jpeg,image/gif,image/webp"}),
        )
        self.fields["image-variable"] = forms.CharField(
            required=False,
            label="Variable",
            help_text="The variable that gets the image. If empty, it is added to the input.",
        )

    @property
    def images(self) -> list[str]:
        """The references of the case's stored images."""
        variables = self._original.get("vars") or {}
        values = [*map(self._original.get, ("input", "messages", "turns")), *variables.values()]
        return list(dict.fromkeys(list_images(values)))

    def clean_image(self) -> bytes | None:
        file = self.cleaned_data["image"]
        try:
            return validate_image(file.read(MAX_IMAGE_BYTES + 1), "The file") if file else None
        except InvalidValueError as error:
            raise forms.ValidationError(str(error), code=error.code) from None

    def attach_image(self, case: dict[str, Any]) -> dict[str, Any]:
        """Return `case` with the uploaded image, if any."""
        if not (content := self.cleaned_data["image"]):
            return case
        image = {"image": to_data_url(content)}
        if (name := self.cleaned_data["image-variable"].strip("{} ")) not in ("", "input"):
            return case | {"vars": {**(case.get("vars") or {}), name: image}}
        if (value := case.get("input")) is None:
            return case | {"input": image}
        return case | {"input": [*(value if isinstance(value, list) else [value]), image]}

    @property
    def main_fields(self) -> list[forms.BoundField]:
        return self.select_fields(
            *_MAIN_CASE_FIELDS[:4], *["output"] * self._scores_outputs, *_MAIN_CASE_FIELDS[4:]
        )

    @property
    def collapsible_groups(self) -> list[tuple[str, list[forms.BoundField], bool]]:
        """(title, fields, is_expanded) for each collapsible group."""
        groups = {
            "Add an image": ("image",),
            "Case assertions and minimum score": ("assertions", "minimum_score"),
            "Conversation (instead of an input)": ("messages", "turns"),
            "Recorded answer": RECORDED_FIELDS[self._scores_outputs :],
        }
        grouped_names = {*_MAIN_CASE_FIELDS, *RECORDED_FIELDS}.union(*groups.values())
        groups["More"] = tuple(name for name in Case.model_fields if name not in grouped_names)
        fields_by_title = {
            title: self.select_fields(*names) for title, names in groups.items() if names
        }
        return [
            (title, group, self.has_value_or_error(group))
            for title, group in fields_by_title.items()
        ]

    def clean(self) -> None:
        if error := _describe_duplicate_key(self.cleaned_data.get("metadata"), self._original):
            self.add_error("metadata", error)
        other_variables = self.cleaned_data.get("vars")
        for name, path in self.paths.items():
            is_set_variable = len(path) == 2 and self.cleaned_data.get(name, ABSENT) is not ABSENT
            if is_set_variable and isinstance(other_variables, dict) and path[1] in other_variables:
                self.add_error(name, "Is also given under other variables. Remove one.")

    def get_case(self) -> Any:
        case, other_variables = self.get_raw_config(exclude=("vars",)), self.cleaned_data["vars"]
        if other_variables is not ABSENT:
            case["vars"] = (
                case.get("vars", {}) | other_variables
                if isinstance(other_variables, dict)
                else other_variables
            )
        return {name: case[name] for name in Case.model_fields if name in case}


def build_case_form(
    suite: Suite, origin: FormOrigin, as_json: bool, data: Any = None, files: Any = None
) -> CaseForm | JsonCaseForm:
    if as_json:
        return JsonCaseForm(origin.displayed, data)
    return CaseForm(suite.plan, origin.displayed, data, files, is_new=origin.stored is None)


def normalize_form_case(form: CaseForm | JsonCaseForm, *, strict: bool = False) -> Any:
    """Return the case in stored form. If it is invalid, raise if `strict`, else return it as is."""
    raw_case = form.get_case()
    try:
        case = validate_model(
            Case, {"id": "-", **raw_case} if isinstance(raw_case, dict) else raw_case
        )
    except ApplicationError:
        if strict:
            raise
        return resolve_scalars(raw_case)
    excluded = set() if "id" in raw_case else {"id"}
    return case.model_dump(mode="json", exclude_defaults=True, exclude=excluded)


class PromptForm(SpecForm):
    def __init__(
        self, base_version: PromptVersion | None, data: Any, *, can_activate: bool
    ) -> None:
        super().__init__(data)
        texts = (
            {"prompt": base_version.prompt, "system": base_version.system or None}
            if base_version
            else None
        )
        self.add_model_fields(NewPrompt, texts, skip=("note",))
        for name, rows in (("system", 5), ("prompt", 10)):
            attrs = self.fields[name].widget.attrs
            attrs |= {"class": "mono", "rows": max(attrs["rows"], rows)}
        self.fields["system"].label = "System message"
        self.fields["prompt"].help_text = "{{input}}, {{context}} and any {{variable}} of a case."
        self.add_field(
            ("note",), fields.StrippedTextField(label="Note", help_text="What changed, and why.")
        )
        if can_activate:
            self.fields["use"] = fields.StoredBooleanField(True, label="Make it the suite's prompt")


class SettingsForm(SpecForm):
    """Edits a suite's `settings`.

    If `suite` is None, it has only the fields needed to create one.
    """

    def __init__(
        self, suite: Suite | None, data: Any = None, settings: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(data)
        config = dict.fromkeys(SETTING_NAMES) | dict(
            settings or {"name": ABSENT, "target": {"model": ""}}
        )
        # For other target types, the model fields are hidden and keep their previous values.
        model = config["target"] if "model" in (config["target"] or {}) else None
        model = model or (suite and get_model_target(suite)) or {}
        self._providers = list_provider_names(suite.plan if suite else {})
        self.add_model_fields(
            SuiteHeader, config | {"description": config.get("description") or None}
        )
        self._add_target_field(config["target"] or {})
        self._add_model_selector("target", model, blank="Choose…")
        self._add_model_selector("judge", config.get("judge") or {}, blank="The server's default")
        if suite:
            self.fields[
                "name"
            ].help_text = "A suite file with this name shares its runs and policy."
            self.add_model_fields(ModelTarget, model, parent_path=("target",), only=MODEL_OPTIONS)
            self.add_model_fields(
                JudgeSettings, config["judge"], parent_path=("judge",), skip=("model",)
            )
            self.add_model_fields(Sampling, config["sampling"], parent_path=("sampling",))
            nonnull_config = {name: value for name, value in config.items() if value is not None}
            self.add_model_fields(
                Plan, nonnull_config, only=("strip_reasoning", "minimum_score", "actions")
            )
            self._add_detector_fields(config["detectors"] or {})
            self.add_model_fields(ReviewSettings, config["review"], parent_path=("review",))
        else:
            self.fields["name"].help_text = ""
            self.fields["name"].widget.attrs["autofocus"] = True

    def _add_target_field(self, target: Mapping[str, Any]) -> None:
        kinds = {"model": "A model", "recorded": "None: score each case's recorded output"}
        for name in RegisteredTarget.objects.values_list("name", flat=True):
            kinds[REGISTERED_PREFIX + name] = f"HTTP target {name}"
        kind = "model" if "model" in target else "recorded"
        help_text = "An admin can add your own application as an HTTP target."
        if "registered" in target:
            kind = REGISTERED_PREFIX + target["registered"]
        elif target == FILE_TARGET:
            kind, kinds["file"] = "file", "The target from the suite file"
            help_text = (
                "Only a suite file can change this target, or restore it if you choose another."
            )
        choice = fields.StoredChoiceField(kind, kinds, label="Target type", help_text=help_text)
        self.add_field(("target",), choice, "kind")

    def _add_model_selector(self, section: str, config: Mapping[str, Any], *, blank: str) -> None:
        provider, _, model = (text.strip() for text in config.get("model", "").partition("/"))
        names = {name: name for name in [*self._providers, provider] if name}
        is_required = section == "target" and self.data.get("kind", "model") == "model"
        self.fields[f"{section}-provider"] = fields.StoredChoiceField(
            provider or ABSENT, names, blank=blank, label="Provider", required=is_required
        )
        model_field = fields.StrippedTextField(model or ABSENT, label="Model", required=is_required)
        model_field.help_text = "As the provider names it, such as gpt-6-luna."
        self.add_field((section, "model"), model_field)

    def _add_detector_fields(self, config: Mapping[str, Any]) -> None:
        for name, label in _DETECTOR_LABELS.items():
            choice = fields.StoredChoiceField(
                config.get(name, ABSENT),
                {True: "On", False: "Off"},
                blank="The server's default",
                label=label,
                help_text=DetectorSettings.model_fields[name].description,
                required=False,
            )
            self.add_field(("detectors", name), choice)
        self.add_model_fields(
            DetectorSettings, config, parent_path=("detectors",), skip=_DETECTOR_LABELS
        )

    def get_target_section(self) -> dict[str, Any]:
        return self._get_section("target")

    def get_judge_section(self) -> dict[str, Any]:
        return self._get_section("judge")

    def _get_section(self, name: str) -> dict[str, Any]:
        section_fields = self.select_fields(name)
        return {
            "main": section_fields[:2],
            "advanced": section_fields[2:],
            "is_expanded": self.has_value_or_error(section_fields[2:]),
        }

    def get_scoring_fields(self) -> list[forms.BoundField]:
        return self.select_fields("sampling", "minimum_score")

    def get_safety_fields(self) -> list[forms.BoundField]:
        return self.select_fields("detectors", "actions")

    def get_review_fields(self) -> list[forms.BoundField]:
        return self.select_fields("review")

    def get_settings(self) -> dict[str, Any]:
        """Return the `settings` argument for creating or updating a suite."""
        config = self.get_raw_config(exclude=("kind",))
        for section in ("target", "judge"):
            provider = self.cleaned_data[f"{section}-provider"]
            if provider is not ABSENT or section in config or section == "target":
                section_config = config.setdefault(section, {})
                section_config["model"] = (
                    f"{'' if provider is ABSENT else provider}/{section_config.get('model', '')}"
                )
        kind = self.cleaned_data["kind"]
        targets = {"model": config["target"], "recorded": None, "file": FILE_TARGET}
        config["target"] = targets.get(kind, {"registered": kind.removeprefix(REGISTERED_PREFIX)})
        return dict.fromkeys(str(path[0]) for path in self.paths.values()) | config


def rebase_settings(
    origin: FormOrigin, submitted_settings: dict[str, Any], current_settings: dict[str, Any]
) -> FormOrigin:
    rebased = origin.rebase(
        submitted_settings | {"description": submitted_settings["description"] or ""},
        current_settings,
    )
    targets = [
        settings["target"] for settings in (origin.stored, submitted_settings, current_settings)
    ]
    if targets[0] != targets[1] and not all("model" in (target or {}) for target in targets):
        # Fields of different target types must not be merged.
        rebased.displayed["target"] = submitted_settings["target"]
    return rebased


IMPORT_MODES = {
    "append": "Append: add the rows after the suite's cases",
    "update": "Update by id: change the file's columns in cases with the same id, and add the rest",
    "replace": "Replace: delete the suite's cases, and keep only the file's",
}


class MappedColumn(NamedTuple):
    heading: str
    field: forms.BoundField
    samples: list[str]
    is_suggested: bool


class ColumnMappingForm(forms.Form):
    use_required_attribute = False
    mode = forms.ChoiceField(
        choices=IMPORT_MODES, widget=forms.RadioSelect, initial="append", label="How to import it"
    )

    def __init__(self, preview: CaseFilePreview, plan: Mapping[str, Any], data: Any = None) -> None:
        super().__init__(data)
        self.preview = preview
        # A column that the plan uses as a variable, such as {{question}}, gets no suggestion.
        self._used_variables = {name.lower() for name in iter_placeholders(dict(plan))}
        self._field_names = {
            heading: f"column-{compute_etag(heading)}"
            for heading in preview.columns[:MAX_MAPPED_COLUMNS]
        }
        for heading, name in self._field_names.items():
            self.fields[name] = self._build_column_field(heading)

    def _build_column_field(self, heading: str) -> forms.ChoiceField:
        column, initial = parse_heading(heading), self.preview.default_mapping[heading]
        key = column.key or column.field
        choices = [
            (str(Column("vars", key)), f"Variable {{{{{key}}}}}"),
            (str(Column("metadata", key)), f"Metadata {key}"),
            *((field, field) for field in CASE_FIELDS),
            (IGNORE_COLUMN, "Ignore"),
        ]
        if heading.lower() not in self._used_variables:
            initial = self.preview.suggested_mapping.get(heading, initial)
            if candidates := self.preview.ambiguous_columns.get(heading):
                initial, choices = "", [("", f"Choose: {' or '.join(candidates)}?"), *choices]
        return forms.ChoiceField(
            choices=choices,
            initial=initial,
            widget=forms.Select({"aria-label": f"Read {heading} as"}),
            error_messages={"required": "This column name is ambiguous. Choose one."},
        )

    def has_all_columns(self) -> bool:
        """Return whether the submitted data has a choice for each column of this file."""
        return all(name in self.data for name in self._field_names.values())

    def to_unbound(self, plan: Mapping[str, Any]) -> ColumnMappingForm:
        """Return an unbound form that keeps the choices submitted for a previous upload."""
        form = ColumnMappingForm(self.preview, plan)
        form.initial = {name: self.data[name] for name in self.fields if name in self.data}
        return form

    def iter_columns(self) -> Iterator[MappedColumn]:
        for index, (heading, name) in enumerate(self._field_names.items()):
            samples = [row[index] for row in self.preview.rows]
            is_suggested = self[name].value() == self.preview.suggested_mapping.get(heading, False)
            yield MappedColumn(heading, self[name], samples, is_suggested)

    def get_mapping(self) -> dict[str, str]:
        selected = {heading: self.cleaned_data[name] for heading, name in self._field_names.items()}
        return {
            heading: destination
            for heading, destination in selected.items()
            if destination != self.preview.default_mapping[heading]
        }
