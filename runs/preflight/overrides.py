"""Per-run settings: overrides of a stored suite, run metadata and case selection.

RunOverrides never contain a URL, an environment variable or code, so a server accepts them.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field
from pyroaring import BitMap

from engine.core.cases import is_metadata_match
from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_CASES, MAX_NAME_CHARS, MAX_SAMPLES
from engine.core.settings import Options
from engine.core.spec import JsonObject, Name, Spec, Text
from engine.core.text import format_quoted, suggest_closest
from runs.gates.services import load_run_aggregate
from runs.models import Run
from runs.plans import PlanTransform, apply_overrides, build_override_transform
from runs.results.aggregates import BitmapName
from suites.case_sets import CaseBatches, iter_case_keys
from suites.files.spool import SpooledCase
from suites.models import RegisteredTarget, Suite
lazy from suites.selectors import open_case_bodies
lazy from suites.services.suites import get_retained_prompt

NO_TARGET_MESSAGE = (
    "has no target on the server, which takes no URL from a file. To run it there, choose a model "
    "or a registered target, in its settings or for one run."
)


@dataclass(frozen=True)
class CaseSelection:
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # Only the cases that did not pass in this run.
    failed_in: Run | None = None
    limit: int | None = None

    def __bool__(self) -> bool:
        return bool(self.metadata or self.failed_in or self.limit)

    def filter_batches(self, batches: CaseBatches) -> Iterator[list[SpooledCase]]:
        failed_keys = self._get_failed_keys()
        selected_count = 0
        for batch in batches:
            selected_cases = [
                case
                for case in batch
                if is_metadata_match(case.metadata or {}, self.metadata)
                and (failed_keys is None or case.key in failed_keys)
            ][: self.limit and self.limit - selected_count]
            selected_count += len(selected_cases)
            yield selected_cases
            if selected_count == self.limit:
                break
        if self and not selected_count:
            hint = " In a case file, name that column metadata.KEY." if self.metadata else ""
            raise InvalidInputError(
                f"No case matches the selection, so there is nothing to run.{hint}",
                code="no_case_selected",
            )

    def _get_failed_keys(self) -> set[str] | None:
        if not (run := self.failed_in):
            return None
        # A case that the run never executed counts as not passed.
        not_passed = BitMap(range(run.case_count)) - load_run_aggregate(run).get_cases(
            BitmapName.STATUS_PASSED
        )
        return set(iter_case_keys(run.case_set_id, not_passed))


class RunMetadata(Spec):
    branch: Text = Field("", max_length=MAX_NAME_CHARS, description="The branch under test.")
    commit: Text = Field("", max_length=64, description="The commit under test.")
    labels: dict[Name, Annotated[Text, Field(max_length=1000)]] = Field(
        {}, max_length=50, description="Free-form labels, such as the CI job ID."
    )


def extract_run_metadata(source: object) -> dict[str, Any]:
    """Return the branch, commit and labels of a run or a request, as RunOrigin arguments."""
    return {name: getattr(source, name) for name in RunMetadata.model_fields}


class RunOverrides(RunMetadata):
    """Settings for one run. An omitted field keeps the suite's value."""

    model: Name | None = Field(None, description="Use this provider/model as the target.")
    target: Name | None = Field(None, description="Use the registered target of this name.")
    prompt_version: int | None = Field(
        None, ge=1, lt=2**31, description="The prompt version for a model target."
    )
    judge: Name | None = Field(None, description="The judge's provider/model.")
    samples: int | None = Field(
        None, ge=1, le=MAX_SAMPLES, description="The number of answers per case."
    )
    reducer: Literal["all", "any", "majority"] | None = Field(
        None, description="How many of a case's samples must pass."
    )
    metadata: JsonObject = Field({}, description="Run only the cases with this metadata.")
    limit: int | None = Field(
        None, ge=1, le=MAX_CASES, description="Run at most this many of the selected cases."
    )
    options: Options = Field(default_factory=Options, description="The execution options.")

    def get_overrides(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as `Run.overrides` stores them."""
        return self.model_dump(
            exclude_defaults=True, exclude={"options", *RunMetadata.model_fields}
        )

    def check_unset(self, field_names: Iterable[str], source_name: str) -> None:
        """Raise InvalidInputError for each of `field_names` that is set."""
        message = f"Does not apply to {source_name}. Remove it."
        if names := [name for name in field_names if getattr(self, name)]:
            raise InvalidInputError(
                Problem(message, (name,), code="not_applicable") for name in names
            )

    def build_selection(self, failed_in: Run | None = None) -> CaseSelection:
        return CaseSelection(self.metadata, failed_in, self.limit)

    def build_plan_transform(self, suite: Suite) -> PlanTransform:
        target = self._resolve_target(suite)

        def transform_plan(raw_plan: dict[str, Any]) -> dict[str, Any]:
            raw_plan = apply_overrides(raw_plan, judge=self.judge, samples=self.samples)
            raw_plan["target"] = target
            if self.reducer:
                reducer = {"reducer": self.reducer, "minimum_pass_rate": None}
                raw_plan["sampling"] = (raw_plan.get("sampling") or {}) | reducer
            return raw_plan

        return transform_plan

    def _resolve_target(self, suite: Suite) -> dict[str, Any] | None:
        if self.model and self.target:
            raise _build_field_error(
                "target", "Choose a model or a registered target, not both.", "mutually_exclusive"
            )
        target: dict[str, Any] | None = suite.plan.get("target")
        if self.target:
            target = _get_registered_target(self.target)
        elif self.model:
            # A model override keeps the suite's prompt.
            target = target if target and "model" in target else get_retained_prompt(suite)
            target = target | {"model": self.model}
        if self.prompt_version is None:
            return target
        if not target or "model" not in target:
            raise _build_field_error(
                "prompt_version",
                "Only a model is sent a prompt. Choose one as target.",
                "not_applicable",
            )
        if not (version := suite.prompts.filter(number=self.prompt_version).first()):
            raise _build_field_error(
                "prompt_version",
                f"The suite has no version {self.prompt_version}.",
                "prompt_version_not_found",
            )
        return target | {"prompt": version.prompt, "system": version.system or None}


@dataclass(frozen=True, kw_only=True)
class LocalInputs:
    """The inputs that only a local run accepts, because they may name a file, a URL or code."""

    # A provider/model, URL or module:function that replaces the suite's target.
    target: str | None = None
    # The index of the entry of the file's `targets` to run. It takes precedence over `target`.
    variant: int | None = None
    # A file of recorded outputs.
    outputs: Path | None = None
    failed_in: Run | None = None
    # A run reference, or the path of a saved report.
    baseline: str | None = None
    update_policy: bool = False

    def build_plan_transform(self, overrides: RunOverrides) -> PlanTransform | None:
        """Return the transform of a suite file's plan, or None if nothing overrides it."""
        overrides.check_unset(("target", "prompt_version", "reducer"), "a suite file")
        target = (self.target or overrides.model) if self.variant is None else None
        return build_override_transform(
            target=target, judge=overrides.judge, samples=overrides.samples
        )


def check_has_target(suite: Suite, overrides: RunOverrides) -> None:
    """Raise InvalidInputError if a suite from a remote run has no target and no recorded outputs.

    The server drops the file's URL, because only an admin may register one. Every case would be a
    target error, and that run would determine the suite's status.
    """
    has_target = suite.plan.get("target") or overrides.model or overrides.target
    if has_target or not suite.runs.filter(remote=True).exists():
        return
    with open_case_bodies(suite) as bodies:
        if not any("output" in orjson.loads(body) for body in bodies):
            message = f"The suite {format_quoted(suite.name)} {NO_TARGET_MESSAGE}"
            raise InvalidInputError(message, code="no_target")


def _get_registered_target(name: str) -> dict[str, Any]:
    if not (registered := RegisteredTarget.objects.filter(name=name).first()):
        hint = suggest_closest(name, RegisteredTarget.objects.values_list("name", flat=True))
        raise _build_field_error(
            "target",
            f"No target named {format_quoted(name)} is registered.{hint}",
            "target_not_found",
        )
    return dict(registered.settings)


def _build_field_error(field_name: str, message: str, code: str) -> InvalidInputError:
    return InvalidInputError([Problem(message, (field_name,), code=code)])
