"""Suite lookup, edit locking and persistence, shared by the other suite services."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction
from django.utils import timezone

from accounts.models import User
from engine.core.exceptions import ApplicationError, InvalidInputError, NotFoundError
from engine.core.text import format_quoted, sanitize_text, suggest_closest
from engine.plan import Plan
from suites.models import CaseSet, PromptVersion, Suite
from suites.selectors import lock_suite


def get_suite_by_name(name: str) -> Suite:
    name = sanitize_text(name)
    if suite := Suite.objects.filter(name=name).first():
        return suite
    hint = suggest_closest(name, Suite.objects.values_list("name", flat=True))
    message = f"There is no file or suite named {format_quoted(name, 200)}.{hint}"
    raise NotFoundError(message, code="suite_not_found", name=name)


def dump_plan(plan: Plan) -> dict[str, Any]:
    """Serialize `plan` without defaults. Unset detectors are omitted to follow server settings."""
    raw_plan = plan.model_dump(mode="json", exclude_defaults=True, exclude={"detectors"})
    if detectors := plan.detectors.model_dump(mode="json", exclude_unset=True):
        raw_plan["detectors"] = detectors
    return raw_plan


def sync_suite_from_file(
    *, name: str, description: str, plan: Plan, case_set: CaseSet, should_update: bool
) -> Suite:
    """Get or create the suite `name`. With `should_update`, overwrite it unless it was edited."""
    content = {"description": description, "plan": dump_plan(plan), "case_set": case_set}
    suite, created = Suite.objects.get_or_create(name=name, defaults=content)
    if should_update and not created:
        Suite.objects.filter(pk=suite.pk, edited_at=None).update(**content)
    return suite


@transaction.atomic
def get_or_create_prompt_version(
    *, suite: Suite, prompt: str, system: str = "", author: User | None = None, note: str = ""
) -> PromptVersion:
    lock_suite(suite)
    if version := suite.prompts.filter(prompt=prompt, system=system).first():
        return version
    number = (suite.prompts.values_list("number", flat=True).first() or 0) + 1
    return suite.prompts.create(
        number=number, prompt=prompt, system=system, author=author, note=note
    )


@contextmanager
def lock_suite_for_edit(suite: Suite) -> Iterator[None]:
    """Lock and refresh `suite` in a transaction, and reject it if it is archived."""
    with transaction.atomic():
        lock_suite(suite)
        suite.refresh_from_db(from_queryset=Suite.objects.select_related("case_set"))
        check_not_archived(suite)
        yield


def check_not_archived(
    suite: Suite, error_type: type[ApplicationError] = InvalidInputError
) -> None:
    """Raise `error_type` if `suite` is archived. Resume and retry pass ConflictError."""
    if suite.archived_at:
        message = f"The suite {format_quoted(suite.name)} is archived. Restore it first."
        raise error_type(message, code="suite_archived", name=suite.name)


def save_edited_suite(suite: Suite) -> None:
    """Save `suite` with `edited_at` set, so that running its file no longer overwrites it."""
    suite.edited_at = timezone.now()
    suite.save()
