"""Determines which results are hidden from a blind reviewer.

An item is blind while it awaits ratings that the run's results would bias: an audit (the results
contain the judge's score) or a reopened item (they contain the earlier ratings). Totals, filters
and comparisons also reveal a score, and runs of a suite repeat answers, so an audit also hides the
suite's later runs, and earlier runs with the same answer.
"""

from functools import cached_property
from uuid import UUID

from django.db.models import Count, Exists, OuterRef, Q, QuerySet, Subquery

from accounts.models import User
from accounts.permissions import PermissionCode, Role, check_permission
from accounts.services import select_principal_user_ids
from review.models import Batch, Item, Recusal, Review
from review.services.queue import filter_rateable, select_active_locks, select_assignments
from runs.models import AnswerRecord, Run
from runs.plans import get_review_settings
from suites.models import StoredCase


class BlindReviewFilter:
    """Decides which results are hidden from `user`. It caches queries: create one per request."""

    def __init__(self, user: User) -> None:
        self._user, self._principal = user, user.principal
        self._is_reviewer = Role.REVIEWER in (user.role, self._principal.role)

    @cached_property
    def items(self) -> QuerySet[Item]:
        """The blind items that the user is expected to rate.

        For a reviewer, these are all blind items. For an editor or admin, they are only those
        assigned by a batch or opened for rating.
        """
        if not (self._is_reviewer or self._has_assignment()):
            return Item.objects.none()
        assigned = Q(Exists(select_assignments().filter(batch__reviewers=self._principal)))
        locked = Q(answer_id__in=select_active_locks().filter(user=self._user).values("answer_id"))
        is_requested = (
            assigned | locked | Q(is_duplicate=False) if self._is_reviewer else assigned | locked
        )
        other_reviews = Review.objects.filter(item=OuterRef("pk")).exclude(
            reviewer__in=select_principal_user_ids(self._user)
        )
        rated_by_others = Q(Exists(other_reviews)) | Q(carried_from__isnull=False)
        blind = Q(audit_probability__isnull=False) | Q(rated_by_others, reopened=True)
        return filter_rateable(
            Item.objects.filter(blind, is_requested, state=Item.State.OPEN), self._user
        )

    @cached_property
    def suite_ids(self) -> set[UUID]:
        """The suites whose results are hidden. A reopened item hides only history."""
        return {pk for pk, audit_count in self._audit_counts.items() if audit_count}

    @property
    def is_possible(self) -> bool:
        """False if no run can be hidden, so that callers can skip loading the run."""
        return self._is_reviewer or bool(self._audit_counts)

    def should_hide_results(self, run: Run) -> bool:
        """Check `run` for a list view.

        It reads no answers, so is stricter than `should_hide_run`.
        """
        return run.suite_id in self.suite_ids and not self._is_own_ci_run(run)

    def should_hide_comparison(self, run: Run) -> bool:
        """Check `run` for a response that may also read other runs of the suite."""
        return self._is_audit_pending(run) or self.should_hide_results(run)

    def should_hide_run(self, run: Run) -> bool:
        """Check `run` for a response that reads only its current results."""
        return self._is_audit_pending(run) or (
            self.should_hide_results(run) and self._is_affected(run)
        )

    def should_hide_history(self, run: Run) -> bool:
        """Check `run` for earlier gates and grades, which contain the ratings of reopened items."""
        has_blind_items = run.suite_id in self._audit_counts and not self._is_own_ci_run(run)
        return self._is_audit_pending(run) or (has_blind_items and self._is_affected(run))

    def filter_hidden_cases(self, run: Run, cases: QuerySet[StoredCase]) -> QuerySet[StoredCase]:
        """Return the `cases` of `run` that share a case or an answer with a blind item."""
        if self._is_audit_pending(run):
            return cases
        if not self.should_hide_history(run):
            return cases.none()
        items = self.items.filter(run__suite_id=run.suite_id)
        item_case = StoredCase.objects.filter(
            case_set_id=OuterRef("run__case_set_id"), position=OuterRef("position")
        )
        digests = items.annotate(digest=Subquery(item_case.values("digest"))).values("digest")
        duplicates = Item.objects.filter(run=run, fingerprint__in=items.values("fingerprint"))
        return cases.filter(Q(digest__in=digests) | Q(position__in=duplicates.values("position")))

    @cached_property
    def _audit_counts(self) -> dict[UUID, int]:
        """The number of blind audit items in each suite that has a blind item."""
        return dict(self.items.values_list("run__suite_id").annotate(Count("audit_probability")))

    def _is_own_ci_run(self, run: Run) -> bool:
        """Return whether this token created `run`. CI can always read the gate of its own run."""
        return self._user.is_token and run.created_by_id == self._user.pk

    def _is_affected(self, run: Run) -> bool:
        """Return whether `run` has a blind item's answer, or could use its run as a baseline."""
        items = self.items.filter(run__suite_id=run.suite_id)
        if items.filter(run_id__lte=run.pk).exists():
            return True
        outputs = AnswerRecord.objects.filter(pk__in=items.values("answer_id")).values("output")
        return AnswerRecord.objects.filter(run=run, output__in=outputs).exists()

    def _has_assignment(self) -> bool:
        """Check for a batch or a lock by index, so that most requests skip the queue query."""
        if self._principal.is_token or not self._principal.has_perm(PermissionCode.REVIEW):
            return False
        batches = Batch.objects.filter(reviewers=self._principal, closed_at=None)
        return batches.exists() or select_active_locks().filter(user=self._user).exists()

    def _is_audit_pending(self, run: Run) -> bool:
        return self._is_reviewer and run.is_active and bool(get_review_settings(run).audit)


def record_recusal(*, user: User, suite_id: UUID) -> None:
    """Make the suite's results visible to `user`, who can then no longer rate its blind items."""
    check_permission(user, PermissionCode.REVIEW)
    items = BlindReviewFilter(user).items.filter(run__suite_id=suite_id)
    fingerprints = set(items.values_list("fingerprint", flat=True))
    recusals = [
        Recusal(user_id=user.principal_id, fingerprint=fingerprint) for fingerprint in fingerprints
    ]
    Recusal.objects.bulk_create(recusals, batch_size=500, ignore_conflicts=True)
