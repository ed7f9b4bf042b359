"""Services that start and cancel a matrix: runs of one suite, each with a different target."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field

from django.db import transaction

from accounts.models import User
from engine.core.exceptions import ConflictError
from runs.lifecycle.transitions import cancel_run
from runs.models import Run, new_key
from runs.preflight.drafts import RunDraft, open_run_draft
from runs.preflight.overrides import RunOverrides
from runs.preflight.validators import (
    ProblemLocator,
    add_variant_prefix,
    check_same_cases,
    check_variant_count,
    map_variants,
)
from runs.services.runs import WORKER_MODE, DraftContext, RunMode, check_can_start, start_run
from suites.models import Suite
from suites.services.base import check_not_archived


@dataclass(frozen=True)
class MatrixDraft:
    """The open drafts of a matrix and their overrides, by variant name."""

    drafts: Mapping[str, RunDraft]
    overrides: Mapping[str, RunOverrides]
    locate_problem: ProblemLocator
    key: str = field(default_factory=new_key)

    def check_variants(self, mode: RunMode) -> None:
        """Check every variant, so that a missing API key is reported before any paid call."""

        def check_variant(name: str) -> None:
            draft, overrides = self.drafts[name], self.overrides[name]
            with mode.create_runtime(draft.plan, overrides.options, draft.file) as runtime:
                check_can_start(draft, overrides, runtime, mode)

        map_variants(check_variant, self.drafts, self.locate_problem)

    def start_variant(self, name: str, mode: RunMode, user: User | None = None) -> Run:
        """Start the run of variant `name`, with an equal part of the cost limit."""
        overrides = self.overrides[name]
        if (limit_usd := overrides.options.max_cost_usd) is not None:
            options = overrides.options.model_copy(
                update={"max_cost_usd": limit_usd / len(self.drafts)}
            )
            overrides = overrides.model_copy(update={"options": options})
        draft = nullcontext(self.drafts[name])
        return start_run(
            suite=draft, overrides=overrides, user=user, mode=mode, matrix=self.key, variant=name
        )[0]


@contextmanager
def open_matrix_draft(
    variants: Mapping[str, RunOverrides],
    open_variant: Callable[[str], DraftContext],
    locate_problem: ProblemLocator,
) -> Iterator[MatrixDraft]:
    """Open the draft of each of `variants`, by name. They must all have the same cases."""
    with ExitStack() as stack:
        drafts = map_variants(
            lambda name: stack.enter_context(open_variant(name)), variants, locate_problem
        )
        check_same_cases(drafts.values())
        yield MatrixDraft(drafts, variants, locate_problem)


def start_matrix(
    *, suite: Suite, variants: Mapping[str, RunOverrides], user: User | None = None
) -> str:
    """Start one run per variant for the workers, atomically, and return the matrix ID."""
    check_variant_count(variants)
    check_not_archived(suite)
    with open_matrix_draft(
        variants, lambda name: open_run_draft(suite, variants[name]), add_variant_prefix
    ) as matrix:
        matrix.check_variants(WORKER_MODE)
        with transaction.atomic():
            for name in variants:
                matrix.start_variant(name, WORKER_MODE, user)
    return matrix.key


def cancel_matrix(*, key: str, user: User | None = None) -> int:
    """Cancel the active runs of the matrix `key`, and return their count."""
    cancelled_count = 0
    for run in Run.objects.filter(matrix=key, state__in=Run.ACTIVE_STATES):
        # The run may have ended since the query.
        with suppress(ConflictError):
            cancel_run(run=run, user=user)
            cancelled_count += 1
    return cancelled_count
