"""Expansion of a suite file's `targets` into variants, one for each run of a matrix."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from engine.core.exceptions import InvalidInputError, Problem, add_path_prefix
from engine.core.limits import MAX_NAME_CHARS, MAX_TARGETS
from engine.core.spec import Name, Spec, validate_model
from engine.core.text import format_quoted, sanitize_text, truncate_text
from suites.files.documents import Document


class TargetMatrix(Spec):
    """The fields that a `targets` entry may have in addition to those of a target."""

    name: Name | None = Field(
        None, description="The target's name in reports. Defaults to its model or function."
    )
    models: list[Name] = Field(
        [], min_length=1, description="Several models, instead of `model`. Each gets its own run."
    )
    prompts: list[Any] = Field(
        [], min_length=1, description="Several prompts, instead of `prompt`. Each gets its own run."
    )


@dataclass(frozen=True)
class TargetVariant:
    """One target expanded from `targets`. Each variant gets its own run of the cases."""

    name: str
    target: dict[str, Any]
    # Index of the `targets` entry that it was expanded from.
    entry_index: int

    def locate_problem(self, problem: Problem) -> Problem:
        """Rewrite a problem path under `target` to this variant's entry in `targets`."""
        if problem.path[:1] != ("target",):
            return problem
        return replace(problem, path=("targets", self.entry_index, *problem.path[1:]))


class MultipleTargetsError(InvalidInputError):
    """The file has `targets`, but the caller expected one plan and would skip the others."""

    def __init__(self, variants: list[TargetVariant], file: str) -> None:
        message = "Several targets run only on this machine, with `evalworks run` and no server."
        super().__init__([Problem(message, ("targets",), file, code="multiple_targets")])
        self.variants = variants


def expand_targets(raw_suite: dict[str, Any]) -> list[TargetVariant]:
    """Return the variants of `targets` (empty if it is absent), or raise an input error."""
    if (entries := raw_suite.get("targets")) is None:
        return []
    if raw_suite.get("target") is not None:
        raise _build_targets_error("Give target or targets, not both.", code="conflicting_fields")
    if not isinstance(entries, list) or not entries:
        raise _build_targets_error("Must be a list of at least one target.", code="not_list")
    variants: list[TargetVariant] = []
    for index, entry in enumerate(entries):
        matrix = _parse_target_matrix(entry, index)
        variant_count = prod(len(axis) or 1 for axis in (matrix.models, matrix.prompts))
        if len(variants) + variant_count > MAX_TARGETS:
            raise _build_targets_error(
                f"Expands to more than the limit of {MAX_TARGETS} runs.", code="too_many_targets"
            )
        variants += _expand_entry(entry, matrix, index)
    return _deduplicate_names(variants, entries)


def _parse_target_matrix(entry: Any, index: int) -> TargetMatrix:
    if not isinstance(entry, dict):
        raise _build_targets_error(
            "Must be a mapping with one of model, url and python.", index, code="not_mapping"
        )
    for field_name in ("model", "prompt"):
        if field_name in entry and f"{field_name}s" in entry:
            raise _build_targets_error(
                f"Give {field_name} or {field_name}s, not both.", index, code="conflicting_fields"
            )
    with add_path_prefix("targets", index):
        return validate_model(
            TargetMatrix, {key: entry[key] for key in TargetMatrix.model_fields if key in entry}
        )


def _expand_entry(
    entry: dict[str, Any], matrix: TargetMatrix, index: int
) -> Iterator[TargetVariant]:
    shared_fields = {
        key: value for key, value in entry.items() if key not in TargetMatrix.model_fields
    }
    models = [({"model": model}, model) for model in matrix.models]
    prompts = [
        ({"prompt": raw_prompt}, _get_prompt_name(raw_prompt, number))
        for number, raw_prompt in enumerate(matrix.prompts, 1)
    ]
    # Never use the URL as a name: it may contain a credential.
    default_name = (
        shared_fields.get("model")
        or shared_fields.get("python")
        or ("" if models else f"target {index + 1}")
    )
    for model, model_name in models or [({}, "")]:
        for prompt, prompt_name in prompts or [({}, "")]:
            name = ", ".join(
                filter(None, (matrix.name or str(default_name), model_name, prompt_name))
            )
            yield TargetVariant(
                truncate_text(sanitize_text(name), MAX_NAME_CHARS),
                shared_fields | model | prompt,
                index,
            )


def _get_prompt_name(prompt: Any, number: int) -> str:
    file = prompt.get("file") if isinstance(prompt, dict) else None
    return PurePosixPath(file).stem if isinstance(file, str) else f"prompt {number}"


def _deduplicate_names(
    variants: list[TargetVariant], entries: list[dict[str, Any]]
) -> list[TargetVariant]:
    """Add a position suffix to duplicate generated names, and reject duplicate explicit names."""
    name_counts = Counter(variant.name for variant in variants)
    for variant in reversed(variants):
        if (
            name_counts[variant.name] > 1
            and entries[variant.entry_index].get("name") == variant.name
        ):
            raise _build_targets_error(
                f"Two targets are named {format_quoted(variant.name)}.",
                variant.entry_index,
                "name",
                code="duplicate_name",
            )
    return [
        replace(target_variant, name=f"{target_variant.name} ({number})")
        if name_counts[target_variant.name] > 1
        else target_variant
        for number, target_variant in enumerate(variants, 1)
    ]


def _build_targets_error(message: str, *path: str | int, code: str) -> InvalidInputError:
    return InvalidInputError([Problem(message, ("targets", *path), code=code)])


def select_variant(document: Document, variant_index: int | None) -> TargetVariant | None:
    with document.locate_errors():
        variants = expand_targets(document.value)
    if variants and variant_index is None:
        raise MultipleTargetsError(variants, document.name)
    return variants[variant_index or 0] if variants else None
