"""Runs, their work units, and their append-only results."""

import uuid

from django.conf import settings
from django.db import models

from common.fields import JsonText
from engine.core.exceptions import ErrorType
from engine.core.limits import MAX_NAME_CHARS
from policies.models import PolicyVersion
from suites.models import CaseSet, PromptVersion, Suite
lazy from policies.gate import Gate


def new_key() -> str:
    return str(uuid.uuid4())


class EvaluatorSettings(models.Model):
    """The server's default judge and detectors, in one row. Suite settings override them."""

    judge = models.CharField(max_length=2 * MAX_NAME_CHARS, blank=True)
    pii = models.BooleanField(default=True)
    false_confirmation = models.BooleanField(default=True)

    @classmethod
    def load(cls) -> EvaluatorSettings:
        return cls.objects.first() or cls(pk=1)


class Run(models.Model):
    class State(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        COMPLETED = "completed"
        STOPPED = "stopped"
        CANCELLED = "cancelled"

    ACTIVE_STATES = (State.QUEUED, State.RUNNING)

    # The public ID. The primary key stays an integer, because every result row stores it.
    key = models.CharField(max_length=36, unique=True, default=new_key, editable=False)
    suite = models.ForeignKey(Suite, models.PROTECT, related_name="runs")
    created_at = models.DateTimeField(auto_now_add=True)
    created_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )
    target = models.TextField(help_text="The target in a few words.")
    # False if the run scores recorded outputs. Denormalised from `plan` for filtering.
    has_target = models.BooleanField(default=True)
    branch = models.CharField(max_length=MAX_NAME_CHARS, blank=True)
    commit = models.CharField(max_length=64, blank=True)
    labels = JsonText(default=dict, blank=True)
    # The ID shared by the runs of one matrix, and this run's variant name in that matrix.
    matrix = models.CharField(max_length=36, blank=True, db_index=True)
    variant = models.TextField(blank=True)

    # Inputs that are pinned when the run is created.
    case_set = models.ForeignKey(CaseSet, models.PROTECT, related_name="runs")
    case_count = models.PositiveIntegerField()
    partial = models.BooleanField(default=False)
    # True for a partial run whose cases were selected because they did not pass in another run.
    selected_by_outcome = models.BooleanField(default=False)
    # True if the run overrides the suite's target, judge or sampling.
    has_overrides = models.BooleanField(default=False)
    # The fields of runs.preflight.overrides.RunOverrides that were set for this run, by name.
    overrides = JsonText(default=dict, blank=True)
    prompt_version = models.ForeignKey(PromptVersion, models.PROTECT, null=True, blank=True)
    policy_version = models.ForeignKey(PolicyVersion, models.PROTECT, null=True, blank=True)
    file_policy = JsonText(null=True, blank=True)
    file_path = models.TextField(blank=True)
    runs_python = models.BooleanField(default=False)
    # True if a remote client runs the target and the Python code. They never run on this machine.
    remote = models.BooleanField(default=False)
    regraded_from = models.CharField(max_length=36, blank=True)
    # The revision of the `regraded_from` run whose answers are graded. Null means the current one.
    source_revision = models.PositiveIntegerField(null=True, blank=True)
    # The number of cases that a regrade omitted because the source run had no answer for them.
    omitted_case_count = models.PositiveIntegerField(default=0)
    options = JsonText()

    state = models.CharField(max_length=16, choices=State, default=State.QUEUED, db_index=True)
    stop_reason = JsonText(null=True, blank=True)
    finished_at = models.DateTimeField(null=True, blank=True)
    # The owner ID of the CLI process that executes the run. If blank, any server or worker may.
    owner_id = models.CharField(max_length=300, blank=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    # Incremented each time that records are superseded.
    revision = models.PositiveIntegerField(default=0)
    # A serialised bitmap of the positions of the retried cases.
    retried_bitmap = models.BinaryField(null=True)
    # Set by a retry of an unfinished run: a serialised bitmap of the only positions to execute,
    # and the `state` and `stop_reason` that the run returns to afterwards.
    retry_scope = models.BinaryField(null=True)
    state_before_retry = JsonText(null=True, blank=True)
    # All known target and judge cost, superseded calls included, in fixed-point units of USD.
    cost_picousd = models.BigIntegerField(default=0)

    # The latest gate, denormalised so that run lists need no join.
    status = models.CharField(max_length=16, default="unavailable")
    gate: models.Field[Gate, Gate] = JsonText(default=dict)
    summary = JsonText(default=dict)
    plan = JsonText()

    class Meta:
        indexes = [models.Index(fields=["suite", "state", "id"], name="suite_runs")]

    @property
    def short_key(self) -> str:
        return self.key[:8]

    @property
    def is_active(self) -> bool:
        return self.state in self.ACTIVE_STATES

    @property
    def label_pairs(self) -> list[tuple[str, str]]:
        """The label items. In a template, `labels.items` would resolve a label named "items"."""
        return list(self.labels.items())

    @property
    def stop_type(self) -> ErrorType | None:
        return self.stop_reason["type"] if self.stop_reason else None

    @property
    def is_being_deleted(self) -> bool:
        return self.stop_type == "being_deleted"

    @property
    def is_stopped_on_errors(self) -> bool:
        """Whether the run stopped because its first calls all failed with the same error."""
        return self.stop_type == "repeated_failure"

    @property
    def is_awaiting_client(self) -> bool:
        if not self.remote or self.regraded_from:
            return False
        failed_answers = AnswerRecord.current.filter(run=self, output__isnull=True)
        unanswered_chunks = self.chunks.filter(state=Chunk.State.AWAITING_ANSWERS)
        return unanswered_chunks.exists() or (self.is_stopped_on_errors and failed_answers.exists())


class RemoteClient(models.Model):
    """The remote client: the CLI process on another machine that sends a run's answers."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")
    # Replaced on resume, so that requests from the previous client are rejected.
    key = models.CharField(max_length=36)
    # The client's path of the suite file. The server never opens it.
    file = models.TextField()
    # A hash of the suite content, with which the client detects that its file has changed.
    fingerprint = models.CharField(max_length=64)


class CasePage(models.Model):
    """One page of the cases that a remote client uploads before its run is created."""

    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")
    upload = models.CharField(max_length=36)
    number = models.PositiveIntegerField()
    created_at = models.DateTimeField(auto_now_add=True, db_index=True)
    size = models.PositiveIntegerField()
    cases = JsonText()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["upload", "user", "number"], name="one_case_page")
        ]


class RunAggregateRecord(models.Model):
    """The sum of the aggregates of the run's chunks, as of its latest gate."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="+")
    aggregate = models.TextField()


class GateRecord(models.Model):
    """One entry in a run's gate history."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="gate_history")
    created_at = models.DateTimeField(auto_now_add=True)
    cause = models.TextField()
    actor = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )
    gate: models.Field[Gate, Gate] = JsonText()

    class Meta:
        ordering = ["-pk"]


class PinnedBaseline(models.Model):
    """The run that a user pinned as the baseline for a suite's later runs."""

    suite = models.OneToOneField(Suite, models.CASCADE, primary_key=True, related_name="+")
    run = models.OneToOneField(Run, models.PROTECT, related_name="pin")
    pinned_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )
    pinned_at = models.DateTimeField(auto_now=True)


class Pairing(models.Model):
    """A baseline's outcomes for a run's cases, recorded when the run started."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    # The branch and the metadata group that the pairing applies to.
    scope = models.TextField()
    # The baseline's run ID. That run may have been deleted, or may come from another database.
    baseline = models.CharField(max_length=36)
    total = models.PositiveIntegerField()
    # Serialised bitmaps of this run's positions.
    passed = models.BinaryField()
    not_passed = models.BinaryField()


class PairwiseJudgement(models.Model):
    """The result of a judge's pairwise comparison of two runs' answers."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+")
    base = models.ForeignKey(Run, models.CASCADE, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)
    created_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.PROTECT, null=True, blank=True, related_name="+"
    )
    # The sum of both runs' revisions at that time. A different sum means that either has changed.
    revisions = models.PositiveIntegerField()
    result = JsonText()


class Chunk(models.Model):
    """A unit of work: the cases from `start` up to `stop` that have no current outcome."""

    class State(models.TextChoices):
        # Waiting for a remote client to send all of the chunk's answers. Executors skip it.
        AWAITING_ANSWERS = "asking"
        WAITING = "waiting"
        LEASED = "leased"
        # Its unfinished cases are outside the run's `retry_scope`, and wait for a resume.
        DEFERRED = "deferred"
        DONE = "done"

    run = models.ForeignKey(Run, models.CASCADE, related_name="chunks", db_index=False)
    start = models.PositiveIntegerField()
    stop = models.PositiveIntegerField()
    state = models.CharField(max_length=8, choices=State, default=State.WAITING)
    # A fencing token, incremented on each lease. A write with a stale value is rejected.
    attempt = models.PositiveIntegerField(default=0)
    owner_id = models.CharField(max_length=300, blank=True)
    expires_at = models.DateTimeField(null=True, blank=True)
    # The aggregate of the chunk's current outcomes, always written in the same transaction.
    aggregate = models.TextField(blank=True)

    class Meta:
        indexes = [models.Index(fields=["run", "state", "start"], name="chunk_queue")]


class CurrentManager(models.Manager):  # type: ignore[type-arg]
    def get_queryset(self) -> models.QuerySet:  # type: ignore[type-arg]
        return super().get_queryset().filter(superseded_in=0)


class Record(models.Model):
    """An append-only row: a retry or a review marks it superseded and inserts another."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    position = models.PositiveIntegerField()
    # The run revision that superseded the row, or 0 while it is current.
    superseded_in = models.PositiveIntegerField(db_default=0)

    objects = models.Manager()
    current = CurrentManager()

    class Meta:
        abstract = True


class AnswerRecord(Record):
    sample = models.PositiveSmallIntegerField()
    # The hash of the request, set only if a later run may reuse the answer.
    digest = models.CharField(max_length=32, null=True)  # noqa: DJ001
    latency_ms = models.FloatField(null=True)
    ttft_ms = models.FloatField(null=True)
    details = JsonText()
    output = models.TextField(null=True)  # noqa: DJ001

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["run", "position", "sample", "superseded_in"], name="one_current_answer"
            )
        ]
        indexes = [
            models.Index(
                fields=["digest"], condition=models.Q(digest__isnull=False), name="answer_reuse"
            )
        ]


class GradeRecord(Record):
    sample = models.PositiveSmallIntegerField()
    status = models.CharField(max_length=16)
    score = models.FloatField(null=True)
    findings = JsonText()
    results = JsonText()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["run", "position", "sample", "superseded_in"], name="one_current_grade"
            )
        ]


class Outcome(Record):
    """A finished case. The row is narrow, so that all outcomes of a run can be read at once."""

    key = models.CharField(max_length=MAX_NAME_CHARS)
    digest = models.CharField(max_length=16)
    status = models.CharField(max_length=16)
    score = models.FloatField(null=True)
    cost_usd = models.FloatField(null=True)
    latency_ms = models.FloatField(null=True)
    ttft_ms = models.FloatField(null=True)
    # Each scored assertion's mean over the samples, by name.
    scores = JsonText()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["run", "position", "superseded_in"], name="one_current_outcome"
            )
        ]


class JudgeCall(models.Model):
    """A validated judge reply, cached so that a resumed or reusing run does not repeat the call."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    position = models.PositiveIntegerField()
    sample = models.PositiveSmallIntegerField()
    revision = models.PositiveIntegerField()
    digest = models.CharField(max_length=32, db_index=True)
    value = JsonText()

    class Meta:
        indexes = [models.Index(fields=["run", "position"], name="judge_call_case")]


class RemoteResults(models.Model):
    """The results of a remote client's Python evaluators for one answer."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="+", db_index=False)
    position = models.PositiveIntegerField()
    sample = models.PositiveSmallIntegerField()
    results = JsonText()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["run", "position", "sample"], name="one_sent_results")
        ]


class ProviderRateLimit(models.Model):
    """The next allowed call time of a rate-limited provider. Locking the row locks its tickets."""

    provider = models.CharField(max_length=300, primary_key=True)
    next_at = models.DateTimeField(null=True)


class ProviderTicket(models.Model):
    """A call that waits for, or holds, a concurrency slot of a provider. Admission is FIFO."""

    provider = models.CharField(max_length=300, db_index=True)
    owner_id = models.CharField(max_length=300)
    # The limits of the ticket's run: maximum calls in flight, and the rate-limit time of this call.
    concurrency = models.BigIntegerField(null=True)
    seconds = models.FloatField()
    admitted = models.BooleanField(default=False)
    expires_at = models.DateTimeField()
