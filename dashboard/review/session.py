"""A user's state in the review queue, stored in the Django session and the query string."""

from time import time
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.contrib import messages
from django.http import Http404, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse

from accounts.http import SignedInRequest
from engine.core.text import format_count, sanitize_text
from review.models import Item
from review.services.queue import (
    SPLIT,
    QueueFilter,
    acquire_next_item,
    select_pending,
)
from runs.models import Run

REASON_LABELS = {
    **{reason.value: reason.label for reason in Item.Reason if reason != Item.Reason.CHOSEN},
    SPLIT: "Split ratings",
}
_SUBMISSION_KEY, _SKIPPED_KEY = "review_last", "review_skipped"
_MAX_SKIPPED = 500
_UNDO_TIMEOUT_SECONDS = 1800


class ReviewSession:
    """A user's state in the review queue: filter, skipped answers and last submission."""

    def __init__(self, request: SignedInRequest) -> None:
        self._request, self._session = request, request.session
        names = ("suite", "run", "reason", "batch")
        self.query = {name: value for name in names if (value := request.GET.get(name))}
        self.run: Run | None = None
        if "run" in self.query:
            runs = Run.objects.select_related("suite").defer("plan", "summary", "suite__plan")
            self.run = get_object_or_404(runs, key=sanitize_text(self.query["run"]))
        self.queue_filter = self._parse_filter()

    def _parse_filter(self) -> QueueFilter:
        suite, batch = self.query.get("suite"), self.query.get("batch")
        reason, run = self.query.get("reason", ""), self.run.pk if self.run else None
        try:
            if (reason and reason not in REASON_LABELS) or (batch and not 0 < int(batch) < 2**63):
                raise Http404
            suite_id = UUID(suite) if suite else None
            return QueueFilter(suite_id, run, reason, int(batch) if batch else None)
        except ValueError:
            raise Http404 from None

    @property
    def query_string(self) -> str:
        return urlencode(self.query)

    def build_url(self, name: str, *args: Any) -> str:
        return reverse(f"review:{name}", args=args, query=self.query)

    @property
    def list_url(self) -> str:
        batch = self.queue_filter.batch
        return reverse("review:batch", args=[batch]) if batch else self.build_url("queue")

    @property
    def skipped_answer_ids(self) -> list[int]:
        return list(self._session.get(_SKIPPED_KEY, ()))

    def skip_answer(self, answer_id: int) -> None:
        self._session[_SKIPPED_KEY] = [*self.skipped_answer_ids, answer_id][-_MAX_SKIPPED:]

    def clear_skipped(self) -> None:
        self._session.pop(_SKIPPED_KEY, None)

    @property
    def last_submission(self) -> dict[str, Any] | None:
        """The submission that Undo would withdraw."""
        submission: dict[str, Any] | None = self._session.get(_SUBMISSION_KEY)
        if not submission or time() - submission["at"] >= _UNDO_TIMEOUT_SECONDS:
            return None
        return submission if Run.objects.filter(key=submission["run"]).exists() else None

    def record_submission(self, **submission: Any) -> None:
        self._session[_SUBMISSION_KEY] = submission | {"at": time()}

    def clear_submission(self) -> None:
        self._session.pop(_SUBMISSION_KEY, None)

    def redirect_to_next(self) -> HttpResponse:
        """Redirect to the next item, or to the list with a message explaining why there is none."""
        user, skipped_ids = self._request.user, self.skipped_answer_ids
        if item := acquire_next_item(
            user=user, queue_filter=self.queue_filter, skipped_answer_ids=skipped_ids
        ):
            return redirect(self.build_url("item", item.pk))
        pending_items = select_pending(user=user, queue_filter=self.queue_filter)
        if (
            skipped_count := pending_items.filter(answer_id__in=skipped_ids)
            .values("answer_id")
            .distinct()
            .count()
        ):
            answers = format_count(skipped_count, "answer")
            message = f"You skipped {answers}. Start again to review them."
            messages.info(self._request, message)
        elif pending_items.exists():
            message = (
                "No item is available now. The rest are locked by other reviewers or await a retry."
            )
            messages.info(self._request, message)
        return redirect(self.list_url)


def mark_results_seen(request: SignedInRequest) -> None:
    """Record that a page since the last submission may have shown the judge's score for it."""
    if (submission := request.session.get(_SUBMISSION_KEY)) and "results_seen" not in submission:
        request.session[_SUBMISSION_KEY] = submission | {"results_seen": True}
