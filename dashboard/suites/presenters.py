"""Template contexts for a suite's assertions, prompts and settings."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.http import HttpRequest

from dashboard.forms import format_field_label, get_editable_types
from dashboard.shortcuts import paginate_items, parse_version_number
from engine.assertions import parse_assertion
from engine.assertions.base import Assertion
from engine.core.exceptions import StaleEtagError
from engine.core.spec import validate_model
from engine.core.text import to_text, truncate_text
from engine.plan import Plan
from suites.etags import compute_etag
from suites.models import PromptVersion, Suite
from suites.services.suites import (
    FILE_TARGET,
    compute_assertion_keys,
    find_active_prompt_version,
    get_current_prompt,
    get_suite_settings,
    list_assertion_names,
    list_suite_assertions,
)
from suites.validators import PYTHON_ASSERTION_TYPE

_PROMPTS_PAGE_SIZE = 20


def build_assertion_rows(suite: Suite) -> list[dict[str, Any]]:
    assertions = list_suite_assertions(suite)
    names, keys = list_assertion_names(assertions), compute_assertion_keys(assertions)
    editable_types = get_editable_types()
    return [
        _build_assertion_row(raw_config)
        | {"name": name, "key": key, "has_form": raw_config["type"] in editable_types}
        for raw_config, name, key in zip(assertions, names, keys, strict=True)
    ]


def _build_assertion_row(raw_config: dict[str, Any]) -> dict[str, Any]:
    summary_parts = [
        format_field_label(field).lower() + ("" if value is True else f": {to_text(value)}")
        for field, value in raw_config.items()
        if field not in Assertion.model_fields
    ]
    conditions = (f"{key}: {to_text(value)}" for key, value in raw_config.get("when", {}).items())
    row = {
        "type": raw_config["type"],
        "when": ", ".join(conditions),
        "summary": truncate_text(" · ".join(summary_parts), 300),
        "is_file_only": raw_config["type"] == PYTHON_ASSERTION_TYPE,
    }
    with suppress(ValueError):
        row["assertion"] = parse_assertion(raw_config)
    return row


def find_prompt_version(suite: Suite, number: object) -> PromptVersion | None:
    return (
        suite.prompts.select_related("author").filter(number=parse_version_number(number)).first()
    )


def build_prompts_context(request: HttpRequest, suite: Suite) -> dict[str, Any]:
    """Return the prompts tab's context. `?version=` is shown and compared with `?against=`."""
    active_version, current_prompt = find_active_prompt_version(suite), get_current_prompt(suite)
    selected_version = (
        find_prompt_version(suite, request.GET.get("version"))
        or active_version
        or suite.prompts.first()
    )
    compared_version = selected_version and find_prompt_version(
        suite, request.GET.get("against", selected_version.number - 1)
    )
    versions = suite.prompts.select_related("author").defer("prompt", "system")
    return {
        "page": paginate_items(request, versions, _PROMPTS_PAGE_SIZE),
        "numbers": list(suite.prompts.values_list("number", flat=True)),
        "selected_version": selected_version,
        "compared_version": None if compared_version == selected_version else compared_version,
        "active_version": active_version,
        "has_model": current_prompt is not None,
        "etag": compute_etag(current_prompt),
    }


def describe_prompt_conflict(
    error: StaleEtagError, stored: Mapping[str, Any], submitted: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the template context for suites/conflict.html."""
    return {
        "message": error,
        "stored": _join_prompt_texts(stored),
        "submitted": _join_prompt_texts(submitted),
    }


def _join_prompt_texts(texts: Mapping[str, Any]) -> str:
    return "\n\n".join(filter(None, (texts.get("system"), texts.get("prompt"))))


def describe_file_target(suite: Suite) -> str | None:
    if get_suite_settings(suite)["target"] != FILE_TARGET:
        return None
    target = validate_model(Plan, {"target": suite.plan["target"]}).target
    return target.get_label() if target else None
