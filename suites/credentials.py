"""Replacement of targets' and providers' credentials with variable references, and its inverse."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from engine.core.credentials import (
    MASK,
    is_literal,
    is_secret_field,
    map_fields,
    mask_settings,
    mask_url,
)
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.json_values import to_hashable

_NON_SECRET_NAMES = ("accept", "content-type", "user-agent", "api-version")


def build_variable_name(*parts: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", "_".join(parts).upper()).strip("_")


def mask_target(target: Mapping[str, Any]) -> dict[str, Any]:
    """Return `target` with possible credentials replaced by variable references.

    Secrets are recognizable only by name or format, so every literal header and query value is
    masked, except those in _NON_SECRET_NAMES.
    """
    masked_target: dict[str, Any] = mask_settings(target)
    if "body" in target:
        masked_target["body"] = map_fields(target["body"], _mask_secret_field)
    if "headers" in target:
        masked_target["headers"] = _mask_headers(target["headers"], "target")
    if "query" in target:
        masked_target["query"] = map_fields(target["query"], _mask_query_literal)
    if "?" in target.get("url", ""):
        base_url, _, query = target["url"].partition("?")
        pairs = (pair.partition("=") for pair in query.split("&"))
        masked_pairs = (name + sign + _mask_literal(name, value) for name, sign, value in pairs)
        masked_target["url"] = f"{base_url}?{'&'.join(masked_pairs)}"
    if "url" in target:
        masked_target["url"] = mask_url(masked_target["url"]).replace(
            MASK, f"${{{build_variable_name('target', 'key')}}}"
        )
    return masked_target


def unmask_target(
    edited_target: Mapping[str, Any], stored_target: Mapping[str, Any]
) -> dict[str, Any]:
    """Restore the stored value of each mask in `edited_target`, an edit of `mask_target` output."""
    headers = _match_stored_headers(edited_target, stored_target, "target")
    masked_target = mask_target(stored_target := {**stored_target, "headers": headers})
    restored_target: dict[str, Any] = _restore_masked_values(
        edited_target, masked_target, stored_target
    )
    stored_pairs_by_mask = defaultdict(list)
    for mask, pair in zip(_split_query(masked_target), _split_query(stored_target), strict=True):
        stored_pairs_by_mask[mask].append(pair)
    pairs = (
        stored_pairs_by_mask[pair].pop(0) if stored_pairs_by_mask[pair] else pair
        for pair in _split_query(edited_target)
    )
    return restored_target | {
        "url": "".join(edited_target["url"].partition("?")[:2]) + "&".join(pairs)
    }


def mask_provider(name: str, provider: Mapping[str, Any]) -> dict[str, Any]:
    """Return `provider` with its headers masked as `mask_target` masks a target's."""
    masked_provider: dict[str, Any] = mask_settings(provider)
    if headers := provider.get("headers"):
        masked_provider["headers"] = _mask_headers(headers, f"provider_{name}")
    return masked_provider


def unmask_provider(
    name: str, edited_provider: Mapping[str, Any], stored_provider: Mapping[str, Any]
) -> dict[str, Any]:
    """Restore the stored value of each mask in an edit of `mask_provider` output."""
    headers = _match_stored_headers(edited_provider, stored_provider, f"provider_{name}")
    stored = {"headers": headers}
    restored: dict[str, Any] = _restore_masked_values(
        edited_provider, mask_provider(name, stored), stored
    )
    return restored


def _match_stored_headers(
    edited: Mapping[str, Any], stored: Mapping[str, Any], prefix: str
) -> dict[str, str]:
    """Return the stored headers, with the letter case that their names have in `edited`."""
    edited_headers = edited.get("headers") or {}
    header_names = {name.lower(): name for name in edited_headers}
    headers = {
        header_names.get(stored_name.lower(), stored_name): value
        for stored_name, value in stored.get("headers", {}).items()
    }
    masks = [mask for name, mask in _mask_headers(headers, prefix).items() if mask != headers[name]]
    for name, value in edited_headers.items():
        if name not in headers and value in masks:
            message = "Is the masked value of a different header. Enter this header's value."
            raise InvalidInputError([Problem(message, ("headers", name), code="masked_value")])
    return headers


def _split_query(target: Mapping[str, Any]) -> list[str]:
    return str(target["url"]).partition("?")[2].split("&")


def _restore_masked_values(edited: Any, masked: Any, stored: Any) -> Any:
    if isinstance(edited, Mapping) and isinstance(masked, Mapping):
        return {
            name: _restore_masked_values(value, masked[name], stored[name])
            if name in masked
            else value
            for name, value in edited.items()
        }
    return stored if to_hashable(edited) == to_hashable(masked) else edited


def _mask_headers(headers: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {name: _mask_literal(name, value, prefix) for name, value in headers.items()}


def _mask_query_literal(name: str, value: Any) -> Any:
    is_template = not isinstance(value, str) or "{{" in value
    return value if is_template else _mask_literal(name, value)


def _mask_literal(name: str, value: str, prefix: str = "target") -> str:
    if name.lower() in _NON_SECRET_NAMES or not is_literal(value):
        return value
    return f"${{{build_variable_name(prefix, name)}}}"


def _mask_secret_field(field: str, value: Any) -> Any:
    return _mask_literal(field, value) if is_secret_field(field, value) else value
