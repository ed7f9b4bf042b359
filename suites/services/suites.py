"""Create a suite and edit its settings, prompts and assertions."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypedDict

from django.db import IntegrityError, transaction
from django.utils import timezone
from pydantic import Field

from accounts.models import User
from engine.assertions import UnknownAssertion
from engine.assertions.base import Assertion
from engine.core.credentials import find_credentials
from engine.core.exceptions import ApplicationError, InvalidInputError, Problem, StaleEtagError
from engine.core.limits import MAX_ASSERTIONS
from engine.core.spec import Spec, Text, build_unknown_field_problem, validate_model
from engine.core.text import format_quoted
from engine.plan import Case, Plan, Rubric
from engine.targets.model import ModelTarget
from suites.etags import check_etag, compute_etag
from suites.files.columns import normalize_name
from suites.files.validators import TOO_MANY_ASSERTIONS_PROBLEM, CaseValidator
from suites.models import CaseSet, PromptVersion, RegisteredTarget, Suite
from suites.services.base import (
    dump_plan,
    get_or_create_prompt_version,
    lock_suite_for_edit,
    save_edited_suite,
)
from suites.suite_file import SuiteHeader
from suites.validators import (
    PYTHON_ASSERTION_TYPE,
    PYTHON_EDIT_PROBLEM,
    list_provider_names,
    validate_model_reference,
)

_PLAN_SETTINGS = (
    "strip_reasoning",
    "judge",
    "minimum_score",
    "sampling",
    "detectors",
    "actions",
    "review",
)
SETTING_NAMES = ("name", "description", "target", *_PLAN_SETTINGS)
MODEL_OPTIONS = ("params", "tools", "tool_results", "max_steps", "output_schema", "stream")
_MODEL_SETTINGS = ("model", *MODEL_OPTIONS)
# Represents the HTTP or Python target that the suite's file defined.
FILE_TARGET = {"from_file": True}
_INVALID_TARGET_PROBLEM = Problem(
    "Choose a model or a registered target. Only a suite file or an admin may name a URL, "
    "and only a suite file may name Python code.",
    ("target",),
    code="target_not_allowed",
)
_PYTHON_ASSERTION_PROBLEM = replace(PYTHON_EDIT_PROBLEM, path=())
RawAssertion = dict[str, Any]


class NewPrompt(Spec):
    system: Text | None = Field(
        None, description="The system message. It may contain {{name}} placeholders."
    )
    prompt: Text = Field(min_length=1, description="The template of the user message.")
    note: Text = Field("", description="What changed, and why.")


class PromptText(TypedDict):
    prompt: str
    system: str


def get_current_prompt(suite: Suite) -> PromptText | None:
    """Return the next run's `prompt` and `system`, or None if the target is not a model."""
    if "model" not in (target := suite.plan.get("target") or {}):
        return None
    prompt = target.get("prompt", ModelTarget.model_fields["prompt"].default)
    return {"prompt": prompt, "system": target.get("system") or ""}


def get_model_target(suite: Suite) -> dict[str, Any] | None:
    """Return the suite's target if it is a model, or else `last_model_target`."""
    target: dict[str, Any] = suite.plan.get("target") or {}
    return target if "model" in target else suite.last_model_target


def get_retained_prompt(suite: Suite) -> dict[str, Any]:
    """Return the `prompt` and `system` to use with any model selected for the suite or a run."""
    target = get_model_target(suite) or {}
    return {name: target[name] for name in ("prompt", "system") if name in target}


def find_active_prompt_version(suite: Suite) -> PromptVersion | None:
    return suite.prompts.filter(**prompt).first() if (prompt := get_current_prompt(suite)) else None


def create_prompt(
    *,
    suite: Suite,
    raw_prompt: dict[str, Any],
    author: User | None = None,
    activate: bool = True,
    expected_etag: str | None = None,
) -> tuple[PromptVersion, bool]:
    """Create a version from `raw_prompt`, a NewPrompt, and return (version, created).

    If a version already has the same text, that version is returned.
    """
    new_prompt = validate_model(NewPrompt, raw_prompt)
    with lock_suite_for_edit(suite):
        previous_count = suite.prompts.count()
        version = get_or_create_prompt_version(
            suite=suite,
            prompt=new_prompt.prompt,
            system=new_prompt.system or "",
            author=author,
            note=new_prompt.note,
        )
        if activate:
            set_active_prompt(suite=suite, version=version, expected_etag=expected_etag)
    return version, version.number > previous_count


def set_active_prompt(
    *, suite: Suite, version: PromptVersion, expected_etag: str | None = None
) -> None:
    with lock_suite_for_edit(suite):
        if (current_prompt := get_current_prompt(suite)) is None:
            raise InvalidInputError(
                "Only a model target has a prompt. Select a model as the suite's target.",
                code="target_not_model",
            )
        if current_prompt != {"prompt": version.prompt, "system": version.system}:
            check_etag(expected_etag, compute_etag(current_prompt), "the suite's prompt")
            texts = {"prompt": version.prompt, "system": version.system or None}
            raw_plan = suite.plan | {"target": suite.plan["target"] | texts}
            suite.plan = dump_plan(validate_model(Plan, raw_plan))
            save_edited_suite(suite)


def get_suite_settings(suite: Suite) -> dict[str, Any]:
    """Return the suite's settings in the format that `update_suite` accepts."""
    target = suite.plan.get("target")
    if suite.registered_target:
        target = {"registered": suite.registered_target.name}
    elif target and "model" in target:
        target = {name: target[name] for name in _MODEL_SETTINGS if name in target}
    elif target:
        target = FILE_TARGET
    settings = {"name": suite.name, "description": suite.description, "target": target}
    return settings | {name: suite.plan.get(name) for name in _PLAN_SETTINGS}


@transaction.atomic
def create_suite(*, settings: Mapping[str, Any], author: User | None = None) -> Suite:
    """Create a suite with no cases. See `update_suite` for `settings`."""
    suite = Suite(case_set=CaseSet.objects.create())
    _apply_settings(suite, settings)
    _save_suite(suite, author)
    return suite


def update_suite(
    *,
    suite: Suite,
    settings: Mapping[str, Any],
    author: User | None = None,
    expected_etag: str | None = None,
) -> bool:
    """Apply `settings` (keys in SETTING_NAMES; None clears one) and return whether any changed.

    `target` is None for recorded outputs, {model, *MODEL_OPTIONS}, {registered: NAME} or
    FILE_TARGET.
    """
    with lock_suite_for_edit(suite):
        previous_etag = compute_etag(get_suite_settings(suite))
        check_etag(expected_etag, previous_etag, "these settings")
        _apply_settings(suite, settings)
        if has_changed := compute_etag(get_suite_settings(suite)) != previous_etag:
            _save_suite(suite, author)
    return has_changed


def archive_suite(*, suite: Suite, archived: bool = True) -> None:
    """Archive or restore `suite`. `edited_at` is unchanged, so it still follows its file."""
    suite.archived_at = timezone.now() if archived else None
    suite.save(update_fields=["archived_at"])


def follow_suite_file(*, suite: Suite) -> None:
    """Clear `edited_at`, so that the next run of a file with this name replaces the content."""
    with lock_suite_for_edit(suite):
        suite.edited_at = suite.registered_target = suite.last_model_target = None
        suite.save()


def _apply_settings(suite: Suite, changes: Mapping[str, Any]) -> None:
    if unknown_names := [name for name in changes if name not in SETTING_NAMES]:
        raise InvalidInputError(
            build_unknown_field_problem((name,), SETTING_NAMES) for name in unknown_names
        )
    previous_settings = get_suite_settings(suite)
    settings = previous_settings | dict(changes)
    raw_plan = suite.plan | {name: settings[name] for name in _PLAN_SETTINGS}
    problems: list[Problem] = []
    with _collect_problems(problems):
        header = validate_model(
            SuiteHeader,
            {
                field_name: settings[field_name]
                for field_name in SuiteHeader.model_fields
                if settings[field_name]
            },
        )
    with _collect_problems(problems):
        raw_plan["target"], registered_target = _resolve_target(suite, settings["target"])
    with _collect_problems(problems):
        plan = validate_model(
            Plan, {name: part for name, part in raw_plan.items() if part is not None}
        )
        problems += [
            *CaseValidator(plan).validate_plan(),
            *_validate_changed_models(plan, suite, previous_settings),
        ]
    if problems:
        raise InvalidInputError(problems)
    suite.name, suite.description = normalize_name(header.name), header.description or ""
    suite.last_model_target = (
        None if isinstance(plan.target, ModelTarget) else get_model_target(suite)
    )
    suite.plan, suite.registered_target = dump_plan(plan), registered_target


@contextmanager
def _collect_problems(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except ApplicationError as error:
        problems += error.problems


def _resolve_target(suite: Suite, choice: Any) -> tuple[Any, RegisteredTarget | None]:
    if choice is None:
        return None, None
    if choice == get_suite_settings(suite)["target"]:
        return suite.plan["target"], suite.registered_target
    if isinstance(choice, dict) and "model" in choice and choice.keys() <= set(_MODEL_SETTINGS):
        return {**choice, **_get_initial_prompt(suite)}, None
    if not isinstance(choice, dict) or list(choice) != ["registered"]:
        raise InvalidInputError([_INVALID_TARGET_PROBLEM])
    # Lock the row, so that a concurrent admin edit either commits first or sees this suite.
    name = str(choice["registered"])
    if (
        registered_target := RegisteredTarget.objects.select_for_update(no_key=True)
        .filter(name=name)
        .first()
    ):
        return registered_target.settings, registered_target
    message = f"There is no registered target {format_quoted(name)}."
    raise InvalidInputError([Problem(message, ("target",), code="target_not_found")])


def _get_initial_prompt(suite: Suite) -> dict[str, Any]:
    """Return the previous model's prompt, or else the newest non-default prompt version."""
    if get_model_target(suite):
        return get_retained_prompt(suite)
    default = ModelTarget.model_fields["prompt"].default
    newest = suite.prompts.exclude(prompt=default, system="").first()
    return {"prompt": newest.prompt, "system": newest.system or None} if newest else {}


def _validate_changed_models(
    plan: Plan, suite: Suite, previous_settings: dict[str, Any]
) -> Iterator[Problem]:
    """Validate only the models that changed, so that an existing one blocks no other edit."""
    providers = list_provider_names(suite.plan)
    target = plan.target if isinstance(plan.target, ModelTarget) else None
    for name, part in (("target", target), ("judge", plan.judge)):
        if part and part.model != (previous_settings[name] or {}).get("model"):
            yield from validate_model_reference(part.model, providers, (name, "model"))


def _save_suite(suite: Suite, author: User | None) -> None:
    try:
        with transaction.atomic():
            save_edited_suite(suite)
    except IntegrityError:
        message = "Another suite, perhaps an archived one, has this name. Choose another."
        raise InvalidInputError([Problem(message, ("name",), code="duplicate_name")]) from None
    if prompt := get_current_prompt(suite):
        get_or_create_prompt_version(suite=suite, author=author, **prompt)


def list_suite_assertions(suite: Suite) -> list[RawAssertion]:
    return list(suite.plan.get("assertions", ()))


def compute_assertion_keys(assertions: Sequence[RawAssertion]) -> list[str]:
    """Return each assertion's ETag, which identifies it even when its index changes.

    The key of a duplicate also covers its name.
    """
    keys: list[str] = []
    for assertion, name in zip(assertions, list_assertion_names(assertions), strict=True):
        key = compute_etag(assertion)
        keys.append(compute_etag(assertion, name) if key in keys else key)
    return keys


def find_assertion(suite: Suite, key: str) -> RawAssertion | None:
    assertions = list_suite_assertions(suite)
    return dict(zip(compute_assertion_keys(assertions), assertions, strict=True)).get(key)


def list_assertion_names(assertions: Sequence[RawAssertion]) -> list[str]:
    """Return the name that results and policies use for each assertion."""
    stubs = [
        Assertion(type=assertion["type"], name=assertion.get("name")) for assertion in assertions
    ]
    return [
        str(bound_assertion.assertion.name)
        for bound_assertion in Rubric(stubs).bind_assertions(Case(id="-"))
    ]


def save_assertion(*, suite: Suite, assertion: Assertion, replaced_key: str | None = None) -> bool:
    """Append `assertion`, or replace the one with `replaced_key`. Return whether it changed."""
    if assertion.type == PYTHON_ASSERTION_TYPE:
        raise InvalidInputError([_PYTHON_ASSERTION_PROBLEM])
    if isinstance(assertion, UnknownAssertion):
        raise InvalidInputError(
            [Problem(assertion.error_message, ("type",), code="unknown_assertion_type")]
        )
    raw_assertion = assertion.model_dump(mode="json", exclude_defaults=True)
    if problems := find_credentials(raw_assertion):
        raise InvalidInputError(problems)
    with lock_suite_for_edit(suite):
        assertions = list_suite_assertions(suite)
        index = (
            len(assertions) if replaced_key is None else _get_assertion_index(suite, replaced_key)
        )
        if replaced_key and compute_etag(raw_assertion) == compute_etag(assertions[index]):
            return False
        if index >= MAX_ASSERTIONS:
            raise InvalidInputError([replace(TOO_MANY_ASSERTIONS_PROBLEM, path=())])
        if judge := raw_assertion.get("judge"):
            providers = list_provider_names(suite.plan)
            if problems := list(
                validate_model_reference(judge["model"], providers, ("judge", "model"))
            ):
                raise InvalidInputError(problems)
        _replace_assertion(suite, index, [raw_assertion])
    return True


def delete_assertion(*, suite: Suite, key: str) -> None:
    with lock_suite_for_edit(suite):
        _replace_assertion(suite, _get_assertion_index(suite, key), [])


def _get_assertion_index(suite: Suite, key: str) -> int:
    assertions = list_suite_assertions(suite)
    if key not in (keys := compute_assertion_keys(assertions)):
        raise StaleEtagError(
            "Someone else changed or deleted this assertion, so nothing was saved.", code="deleted"
        )
    if assertions[index := keys.index(key)]["type"] == PYTHON_ASSERTION_TYPE:
        raise InvalidInputError([_PYTHON_ASSERTION_PROBLEM])
    return index


def _replace_assertion(suite: Suite, index: int, replacements: list[RawAssertion]) -> None:
    assertions = list_suite_assertions(suite)
    names: list[str | None] = list(list_assertion_names(assertions))
    assertions[index : index + 1] = replacements
    names[index : index + 1] = [None] * len(replacements)
    if replacements and (name := replacements[0].get("name")) and name in names:
        message = f"Another assertion is named {format_quoted(name)}. Choose another name."
        raise InvalidInputError([Problem(message, ("name",), code="duplicate_name")])
    # `regex_2` must not become `regex`, or it would inherit that name's history and policy rules.
    while renamed_indexes := [
        i
        for i, current_name in enumerate(list_assertion_names(assertions))
        if names[i] not in (None, current_name)
    ]:
        for i in renamed_indexes:
            assertions[i] = assertions[i] | {"name": names[i]}
    suite.plan = dump_plan(validate_model(Plan, suite.plan | {"assertions": assertions}))
    save_edited_suite(suite)
