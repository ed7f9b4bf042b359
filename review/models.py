from typing import Any

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce

from common.fields import JsonText
from engine.core.limits import MAX_NAME_CHARS
from runs.models import Run

# The reviewer's user ID in a Review query. A token resolves to its creator.
REVIEWER_PRINCIPAL_ID = Coalesce(
    "reviewer__token__creator", "reviewer", output_field=models.BigIntegerField()
)


class Batch(models.Model):
    """A random sample of one run's answers, assigned to specific reviewers."""

    name = models.CharField(max_length=MAX_NAME_CHARS)
    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    reviewers = models.ManyToManyField(settings.AUTH_USER_MODEL, related_name="+")
    items: models.ManyToManyField[Item, Any] = models.ManyToManyField(
        "Item", related_name="batches"
    )
    created_by = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)
    # While this is null, the items are assigned only to the batch's reviewers.
    closed_at = models.DateTimeField(null=True, blank=True)
    # If set, each item needs a rating from every reviewer while the batch is open.
    requires_all_reviewers = models.BooleanField(db_default=False)


class Item(models.Model):
    """One assertion result or finding of one answer, to be reviewed."""

    class Reason(models.TextChoices):
        HUMAN = "human", "Needs a person"
        UNSCORED = "unscored", "No scorer"
        FINDING = "finding", "Critical finding"
        DISAGREEMENT = "disagreement", "Low judge agreement"
        AUDIT = "audit", "Random audit"
        # Never queued: created when a reviewer overrides a score or dismisses a finding.
        CHOSEN = "chosen", "Chosen by a reviewer"

    class Priority(models.IntegerChoices):
        # The gate is unavailable until the item is rated.
        REQUIRED = 0
        # A rule may fail until the finding is dismissed.
        CRITICAL_FINDING = 1
        OPTIONAL = 2

    class State(models.TextChoices):
        OPEN = "open"
        DONE = "done"
        # Undecided, and no longer in the queue.
        DROPPED = "dropped"

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    position = models.PositiveIntegerField()
    sample = models.PositiveSmallIntegerField()
    # The AnswerRecord. Not a foreign key, which would make deleting a run load its answers.
    answer_id = models.BigIntegerField()
    # Exactly one of these is blank. `finding` is from `review.selectors.get_finding_key`.
    assertion = models.CharField(max_length=2 * MAX_NAME_CHARS, blank=True)
    finding = models.CharField(max_length=MAX_NAME_CHARS, blank=True)
    # A hash of the suite, input, answer, context and criteria. Equal items share a rating.
    fingerprint = models.CharField(max_length=32)

    reason = models.CharField(max_length=16, choices=Reason)
    priority = models.PositiveSmallIntegerField(choices=Priority)
    required_rating_count = models.PositiveSmallIntegerField(default=1)
    threshold = models.FloatField()
    # The sampling probability, if a random audit selected the item.
    audit_probability = models.FloatField(null=True, blank=True)
    # A `review.schemas.JudgeResult`, if a judge scored it.
    judge_result = JsonText(null=True, blank=True)

    state = models.CharField(max_length=8, choices=State)
    # Null unless its own reviews decided it.
    decided_at = models.DateTimeField(null=True, blank=True)
    # All ratings are in and disagree on pass or fail, so an editor must settle it.
    has_disagreement = models.BooleanField(db_default=False)
    # A retry has superseded the answer.
    replaced = models.BooleanField(db_default=False)
    # Its propagated decision changed while its run could not be amended.
    stale = models.BooleanField(db_default=False)
    # Deciding another run's item also decides this one, so the global queue omits it.
    is_duplicate = models.BooleanField(db_default=False)
    carried_from = models.ForeignKey(
        "self", models.SET_NULL, null=True, blank=True, related_name="+", db_index=False
    )
    # Its decision was withdrawn, so its run's history contains the earlier ratings.
    reopened = models.BooleanField(db_default=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["answer_id", "assertion", "finding"], name="one_item_per_subject"
            )
        ]
        indexes = [
            models.Index(
                fields=["state", "priority", "-run", "position", "id", "is_duplicate"],
                name="item_order",
            ),
            models.Index(
                fields=["state", "run", "reason", "priority", "has_disagreement", "is_duplicate"],
                name="item_counts",
            ),
            models.Index(fields=["run", "position"], condition=Q(stale=True), name="item_stale"),
            models.Index(fields=["run", "position"], name="item_case"),
            models.Index(fields=["run", "id"], condition=Q(state="open"), name="item_paging"),
            models.Index(
                fields=["run", "assertion"],
                condition=Q(audit_probability__isnull=False),
                name="item_audits",
            ),
            models.Index(
                fields=["fingerprint", "state", "decided_at", "is_duplicate"],
                name="item_duplicates",
            ),
            models.Index(
                fields=["carried_from"], condition=Q(carried_from__isnull=False), name="item_copies"
            ),
        ]


class Review(models.Model):
    """One user's review of an item. Immutable, except for withdrawal."""

    class Kind(models.TextChoices):
        # Requested by the queue, and submitted without seeing other ratings.
        RATING = "rating"
        # An editor's decision between split ratings.
        SETTLEMENT = "settlement"
        # Submitted with the result that it replaces visible.
        OVERRIDE = "override"

    item = models.ForeignKey(Item, models.CASCADE, related_name="reviews")
    reviewer = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    kind = models.CharField(max_length=16, choices=Kind)
    # From 1 to 5. Null if the reviewer gave a score or reviewed a finding.
    rating = models.PositiveSmallIntegerField(null=True, blank=True)
    # From 0 to 100. For a finding, 100 dismisses it and 0 confirms it.
    score = models.FloatField()
    rationale = models.TextField()
    labels = JsonText(default=list)
    correction = models.TextField(blank=True)
    # An audit rating submitted before the judge's score was visible. Calibration uses it instead of
    # the reviewer's later ratings.
    blind = models.BooleanField(db_default=False)
    created_at = models.DateTimeField(auto_now_add=True)
    withdrawn_at = models.DateTimeField(null=True, blank=True)
    withdrawn_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )

    class Meta:
        ordering = ["pk"]
        constraints = [
            models.UniqueConstraint(
                fields=["item", "reviewer", "kind"],
                condition=Q(withdrawn_at__isnull=True),
                name="one_active_review",
            ),
            models.CheckConstraint(condition=Q(score__range=(0, 100)), name="review_score_range"),
        ]


class Recusal(models.Model):
    """Records that a user viewed an answer's results, so cannot rate it in any run."""

    user = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.CASCADE, related_name="+", db_index=False
    )
    fingerprint = models.CharField(max_length=32)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "fingerprint"], name="one_recusal")]


class ReviewLock(models.Model):
    """Reserves the answer that a user has open, until `expires_at`."""

    answer_id = models.BigIntegerField(primary_key=True)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    expires_at = models.DateTimeField()
