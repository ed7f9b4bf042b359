"""Export of a stored suite or its cases, with credentials masked and images as data URLs."""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import orjson

from common.fields import to_json
from engine.core.credentials import (
    ENV_VARIABLE,
    mask_case,
    mask_plan,
)
from engine.core.exceptions import FieldPath, InvalidInputError, Problem
from engine.core.images import REFERENCE_PATTERN, REFERENCE_PREFIX, to_data_url
from engine.core.limits import MAX_FIELD_CHARS
from engine.providers.clouds import CLOUDS
from engine.providers.vendors import VENDORS
from suites.case_sets import read_image
from suites.credentials import build_variable_name, mask_provider, mask_target
from suites.files.images import map_raw_images
from suites.files.writers import write_cases
from suites.models import RegisteredProvider, Suite
from suites.selectors import open_case_bodies


def export_cases(*, suite: Suite, stream: IO[bytes], format: str) -> None:
    """Write the suite's cases to `stream`. Input errors are raised before any write."""
    with open_case_bodies(suite) as bodies:
        write_cases((_export_body(body, format) for body in bodies), stream, format)


def _export_body(body: str, format: str = "json") -> str:
    body = to_json(mask_case(orjson.loads(body))) if '"judge":{' in body else body
    if REFERENCE_PREFIX not in body:
        return body
    case = orjson.loads(body)
    body = to_json(map_raw_images(case, _to_data_url))
    if format in ("csv", "tsv") and len(body) > MAX_FIELD_CHARS:
        message = "Its images are too large for a table cell. Export as JSONL."
        raise InvalidInputError([Problem(message, case=case["id"], code="too_long")])
    return body


def _to_data_url(source: str, path: FieldPath) -> str:
    reference = REFERENCE_PATTERN.fullmatch(source)
    return to_data_url(content) if reference and (content := read_image(reference[1])) else source


def export_suite(*, suite: Suite, plan: Mapping[str, Any], policy: Any, stream: IO[bytes]) -> None:
    """Write the suite as JSON, one case per line. Unused registered providers are omitted."""
    used_providers = _find_plan_providers(plan)
    with open_case_bodies(suite) as bodies:
        for body in bodies:
            if '"judge":{' in body:
                used_providers.update(_iter_provider_names(orjson.loads(body)))
    target, masked_plan = plan.get("target"), mask_plan(plan)
    header = {
        "name": suite.name,
        "description": suite.description,
        **masked_plan,
        "providers": _build_exported_providers(
            suite, masked_plan.get("providers", {}), used_providers
        ),
        "target": target and mask_target(target),
        "policy": policy,
    }
    nonempty_header = {name: part for name, part in header.items() if part not in (None, "", {})}
    stream.write(orjson.dumps(nonempty_header, option=orjson.OPT_INDENT_2).removesuffix(b"\n}"))
    stream.write(b',\n  "cases": [')
    with open_case_bodies(suite) as bodies:
        for index, body in enumerate(map(_export_body, bodies)):
            stream.write(f"{',' * bool(index)}\n    {body}".encode())
    stream.write(b"\n  ]\n}\n")


def list_required_variables(
    *, suite: Suite, plan: Mapping[str, Any], called_assertions: list[dict[str, Any]]
) -> list[str]:
    """List the environment variables that the file from `export_suite` reads.

    `called_assertions` comes from a `CaseValidationResult`.
    """
    used_providers = _find_plan_providers(plan).union(_iter_provider_names(called_assertions))
    providers = _build_exported_providers(suite, plan.get("providers", {}), used_providers)
    variables = set()
    for name in used_providers:
        provider = providers.get(name, {})
        vendor = VENDORS.get(provider.get("kind") or name)
        if "api_key_env" in provider:
            variables.add(provider["api_key_env"])
        variables.update(ENV_VARIABLE.findall(to_json(provider.get("headers", {}))))
        cloud = CLOUDS.get(provider.get("kind") or name)
        if cloud and cloud.required_variables:
            # Its library finds credentials in many places, so none of their variables is required.
            if "base_url" not in provider:
                required = cloud.required_variables
                variables.update(required[key] for key in required.keys() - provider.keys())
        elif vendor and "base_url" not in provider:
            if vendor.needs_key and not (provider.get("sign_in") or "api_key_env" in provider):
                variables.add(vendor.key_envs[0])
            if vendor.base_url is None:
                variables.add(vendor.base_url_env)
    if "url" in (target := plan.get("target") or {}):
        variables.update(ENV_VARIABLE.findall(to_json(mask_target(target))))
    return sorted(variables)


def _find_plan_providers(plan: Mapping[str, Any]) -> set[str]:
    return set(_iter_provider_names([plan.get(part) for part in ("target", "judge", "assertions")]))


def _iter_provider_names(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("model"), str):
        yield value["model"].partition("/")[0].strip()
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_provider_names(item)


def _build_exported_providers(
    suite: Suite, providers: Mapping[str, Any], used_providers: Iterable[str]
) -> dict[str, Any]:
    suite_providers = suite.plan.get("providers", {})
    exported_providers = {
        name: mask_provider(name, providers[name])
        for name in [*suite_providers, *sorted(used_providers)]
        if name in providers
    }
    for name in RegisteredProvider.objects.exclude(encrypted_key="").values_list("name", flat=True):
        if name not in suite_providers and exported_providers.get(name, {}).get("base_url"):
            # Never use a vendor's default variable: its key would be sent to this `base_url`.
            variable = build_variable_name("provider", name, "key")
            exported_providers[name] = {"api_key_env": variable, **exported_providers[name]}
    return exported_providers
