"""A run's plan: resolved from the suite, overrides and the server's defaults, then read by type."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

from engine.core.exceptions import ApplicationError, Error, InvalidInputError
from engine.core.settings import Options, ReviewSettings, Sampling
from engine.core.spec import validate_model
from runs.models import EvaluatorSettings, Run
from suites.models import RegisteredProvider
lazy from accounts.secrets import SecretDecryptionError, decrypt_secret
lazy from engine.assertions.base import ExternalAssertion
lazy from engine.plan import Plan
lazy from engine.providers.routing import get_model_status
lazy from engine.providers.settings import JudgeSettings, Provider
lazy from engine.targets import parse_target_flag
lazy from engine.targets.python import PythonTarget

# Transforms a suite's raw plan for one run.
PlanTransform = Callable[[dict[str, Any]], dict[str, Any]]


def load_plan(run: Run) -> Plan:
    """Validate the whole stored plan. The accessors below read one part, and are much faster."""
    return Plan.model_validate(run.plan)


def build_judge_plan(run: Run, judge: str | None) -> Plan:
    """Return a plan with only the providers and the judge of `run`. `judge` overrides its model."""
    raw_plan = {key: run.plan.get(key) for key in ("providers", "judge")}
    return resolve_plan(apply_overrides(raw_plan, judge=judge))


def load_options(run: Run, changes: Mapping[str, Any] = frozendict()) -> Options:
    """Return the options of `run` with `changes`. Raise InvalidInputError for an invalid change."""
    return validate_model(Options, {**run.options, **changes})


def get_cost_limit(run: Run) -> float | None:
    return cast(float | None, run.options["max_cost_usd"])


def get_sample_count(run: Run) -> int:
    return cast(int, run.plan["sampling"]["samples"])


def get_sampling(run: Run) -> Sampling:
    return Sampling.model_validate(run.plan["sampling"])


def get_minimum_score(run: Run) -> float | None:
    return cast(float | None, run.plan["minimum_score"])


def get_judge_model(run: Run) -> str | None:
    return cast(str | None, (run.plan["judge"] or {}).get("model"))


def get_detector_settings(run: Run) -> Mapping[str, Any]:
    """Return the stored DetectorSettings fields, in the form that a saved report has too."""
    return cast(Mapping[str, Any], run.plan["detectors"])


def get_review_settings(run: Run) -> ReviewSettings:
    return ReviewSettings.model_validate(run.plan.get("review", {}))


def apply_overrides(
    raw_plan: Mapping[str, Any],
    *,
    target: str | None = None,
    judge: str | None = None,
    samples: int | None = None,
) -> dict[str, Any]:
    """Return a copy of `raw_plan` with the overrides that are not None.

    A model override keeps the suite's prompt. A judge override keeps its retries and timeout.
    """
    raw_plan = dict(raw_plan)
    if target is not None:
        new_target = parse_target_flag(target)
        old_target = _coerce_mapping(raw_plan.get("target"))
        is_partial = new_target.keys() <= old_target.keys()
        raw_plan["target"] = old_target | new_target if is_partial else new_target
    if judge is not None:
        raw_plan["judge"] = _coerce_mapping(raw_plan.get("judge")) | {"model": judge}
    if samples is not None:
        raw_plan["sampling"] = merge_mappings(raw_plan.get("sampling"), {"samples": samples})
    return raw_plan


def build_override_transform(**overrides: Any) -> PlanTransform | None:
    """Return `apply_overrides` bound to `overrides`, or None if all of them are None."""
    has_overrides = any(value is not None for value in overrides.values())
    return partial(apply_overrides, **overrides) if has_overrides else None


def merge_mappings(*mappings: Any) -> Any:
    """Merge `mappings`; later keys win. A non-mapping is returned for validation to reject."""
    result: dict[str, Any] = {}
    for mapping in mappings:
        if not isinstance(mapping, dict | None):
            return mapping
        result |= mapping or {}
    return result


def _coerce_mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def has_python_code(plan: Plan, called_assertions: Iterable[ExternalAssertion]) -> bool:
    return isinstance(plan.target, PythonTarget) or any(
        assertion.type == "python" for assertion in called_assertions
    )


def apply_server_defaults(raw_plan: Mapping[str, Any]) -> dict[str, Any]:
    """Return `raw_plan` with omitted providers, judge and detectors taken from the server."""
    defaults = EvaluatorSettings.load()
    registered_providers = dict(RegisteredProvider.objects.values_list("name", "settings"))
    toggles = {"pii": defaults.pii, "false_confirmation": defaults.false_confirmation}
    return {
        **raw_plan,
        "providers": registered_providers | (raw_plan.get("providers") or {}),
        "judge": raw_plan.get("judge") or defaults.judge or None,
        "detectors": toggles | (raw_plan.get("detectors") or {}),
    }


def resolve_plan(raw_plan: Mapping[str, Any]) -> Plan:
    """Validate `raw_plan` with the server's defaults. Raise InvalidInputError if it is invalid."""
    return validate_model(Plan, apply_server_defaults(raw_plan))


def load_provider_keys(plan: Plan) -> dict[str, str]:
    """Return the stored API keys for `plan`, each only for its registered kind and base URL."""
    keys = {}
    for registered in RegisteredProvider.objects.exclude(encrypted_key=""):
        registered_settings = Provider.model_validate(registered.settings)
        plan_settings = plan.providers.get(registered.name)
        if plan_settings and (plan_settings.kind, plan_settings.base_url) == (
            registered_settings.kind,
            registered_settings.base_url,
        ):
            try:
                keys[registered.name] = decrypt_secret(registered.encrypted_key)
            except SecretDecryptionError as error:
                raise InvalidInputError(
                    f'Provider "{registered.name}": {error}', code="unreadable_secret"
                ) from None
    return keys


def save_evaluator_settings(
    *, judge: str, pii: bool, false_confirmation: bool
) -> EvaluatorSettings:
    """Save the server's defaults. A blank `judge` means none.

    A judge that cannot be called yet is accepted: see `find_judge_error`.
    """
    try:
        model = validate_model(JudgeSettings, judge).model if judge.strip() else ""
    except ApplicationError as error:
        raise InvalidInputError(
            replace(problem, path=("judge",)) for problem in error.problems
        ) from None
    values = {"judge": model, "pii": pii, "false_confirmation": false_confirmation}
    key = EvaluatorSettings.load().pk
    return EvaluatorSettings.objects.update_or_create(pk=key, defaults=values)[0]


def find_judge_error(*, judge: str) -> Error | None:
    """Return the error that prevents calling `judge` (provider/model), or None. Makes no call."""
    try:
        plan = resolve_plan({})
        return get_model_status(judge, plan.providers, load_provider_keys(plan)).error
    except ApplicationError as error:
        return {"type": "missing_key", "message": str(error)}
