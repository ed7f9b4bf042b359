"""Views for human review: the queue, the rating page, batches and actions on a case."""

from io import BytesIO
from typing import Any
from uuid import UUID

import orjson
from django.contrib import messages
from django.db.models import Q, QuerySet
from django.http import Http404, HttpResponse, HttpResponseBadRequest, StreamingHttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.utils.http import content_disposition_header
from django.utils.text import slugify
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from accounts.http import SignedInRequest, flash_errors
from accounts.permissions import PermissionCode, require_permission
from common.db import iterate_in_snapshot
from dashboard.review.forms import BatchForm, ReviewersForm
from dashboard.review.presenters import (
    MAX_DIMENSIONS,
    build_batch_context,
    build_dimensions,
    build_queue_context,
    build_rating_context,
)
from dashboard.review.session import ReviewSession
from dashboard.shortcuts import get_next_url, get_suite_or_404, paginate_items
from engine.core.exceptions import ApplicationError, ConflictError
from engine.core.text import format_quoted, sanitize_text
from policies.gate import get_headline_status
from review.models import Batch, Item, Review
from review.schemas import DISMISS_SCORE, ReviewInput, build_field_error, describe_incomplete_run
from review.selectors import GradedAnswer, load_graded_answer
from review.services import batches as batch_services
from review.services.items import ItemFactory
from review.services.queue import acquire_review_lock
from review.services.reviews import (
    add_regression_case,
    build_regression_case,
    submit_answer_reviews,
    withdraw_reviews,
)
from review.visibility import BlindReviewFilter, record_recusal
from runs.models import AnswerRecord, Run
from suites.files.writers import write_cases

_MAX_BATCH_RUN_CHOICES = 50
_ROW_CONTENT_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}
_TEXT_FIELD_SUFFIXES = ("-rationale", "correction")


def show_queue(request: SignedInRequest) -> HttpResponse:
    return render(request, "review/queue.html", build_queue_context(request))


def _get_batch_queryset() -> QuerySet[Batch]:
    batches = Batch.objects.select_related("run__suite", "created_by").prefetch_related("reviewers")
    run_fields = ("run__key", "run__state", "run__retried_bitmap", "run__suite__name")
    return batches.only("name", "created_at", "closed_at", "created_by__username", *run_fields)


def list_batches(request: SignedInRequest) -> HttpResponse:
    pks = Batch.objects.order_by("-pk").values_list("pk", flat=True)
    page = paginate_items(request, pks)
    batches = batch_services.add_progress_counts(
        _get_batch_queryset().filter(pk__in=list(page))
    ).order_by("-pk")
    return render(request, "review/batches.html", {"page": page, "batches": batches})


@require_permission(PermissionCode.EDIT)
def create_batch(request: SignedInRequest) -> HttpResponse:
    key = sanitize_text(request.POST.get("run") or request.GET.get("run", ""))
    completed_runs = Run.objects.filter(state=Run.State.COMPLETED).order_by("-pk")
    recent_run_ids = list(completed_runs.values_list("pk", flat=True)[:_MAX_BATCH_RUN_CHOICES])
    runs = completed_runs.filter(Q(pk__in=recent_run_ids) | Q(key=key)).select_related("suite")
    runs = runs.only("key", "created_at", "suite__name")
    form = BatchForm(request.POST or None, runs=runs, initial={"run": key})
    if form.is_valid():
        try:
            batch = batch_services.create_batch(user=request.user, **form.cleaned_data)
            return redirect("review:batch", batch.pk)
        except ApplicationError as error:
            form.add_problems(error.problems)
    return render(
        request, "review/new_batch.html", {"form": form, "has_runs": bool(recent_run_ids)}
    )


def show_batch(request: SignedInRequest, pk: int) -> HttpResponse:
    batch = get_object_or_404(batch_services.add_progress_counts(_get_batch_queryset()), pk=pk)
    return render(request, "review/batch.html", build_batch_context(request, batch))


@require_permission(PermissionCode.EDIT)
def reassign_batch(request: SignedInRequest, pk: int) -> HttpResponse:
    batch = get_object_or_404(Batch, pk=pk)
    initial = {
        "reviewers": batch.reviewers.all(),
        "requires_all_reviewers": batch.requires_all_reviewers,
    }
    form = ReviewersForm(request.POST or None, initial=initial)
    if form.is_valid():
        try:
            batch_services.assign_batch(user=request.user, batch=batch, **form.cleaned_data)
            messages.success(request, "The batch is reassigned.")
            return redirect("review:batch", pk)
        except ApplicationError as error:
            form.add_problems(error.problems)
    return render(request, "review/reassign_batch.html", {"batch": batch, "form": form})


@require_permission(PermissionCode.EDIT)
@require_POST
def close_batch(request: SignedInRequest, pk: int) -> HttpResponse:
    batch_services.close_batch(user=request.user, batch=get_object_or_404(Batch, pk=pk))
    messages.success(
        request, "The batch is closed. Its remaining items are available to every reviewer."
    )
    return redirect("review:batch", pk)


def download_batch(request: SignedInRequest, pk: int) -> StreamingHttpResponse:
    batch = get_object_or_404(Batch, pk=pk)
    disposition = content_disposition_header(True, f"{slugify(batch.name) or 'batch'}.csv")
    return StreamingHttpResponse(
        iterate_in_snapshot(
            lambda: batch_services.stream_batch_csv(batch=batch, user=request.user)
        ),
        content_type="text/csv; charset=utf-8",
        headers={"Content-Disposition": disposition},
    )


@require_permission(PermissionCode.REVIEW)
@require_POST
def reveal_results(request: SignedInRequest, pk: UUID) -> HttpResponse:
    suite = get_suite_or_404(pk)
    record_recusal(user=request.user, suite_id=suite.pk)
    messages.info(request, f"The blind items of {suite.name} are left to other reviewers.")
    return redirect(get_next_url(request, reverse("suite", args=[suite.pk])))


def _get_answer_or_404(pk: int) -> AnswerRecord:
    answers = AnswerRecord.objects.select_related("run").defer("output", "details")
    return get_object_or_404(answers, pk=pk)


def _redirect_to_case(request: SignedInRequest, run: Run, position: int) -> HttpResponse:
    """Redirect to the page that submitted the form, keeping its filter and sample."""
    return redirect(get_next_url(request, reverse("cases:detail", args=[run.key, position + 1])))


def _flash_gate_status(request: SignedInRequest, run: Run, message: str) -> None:
    if not BlindReviewFilter(request.user).should_hide_results(run):
        message += f" The run's gate is {get_headline_status(run.gate)}."
    messages.success(request, message)


@require_permission(PermissionCode.REVIEW)
@require_POST
def override_result(request: SignedInRequest, pk: int) -> HttpResponse:
    """Override the `score` of the posted `assertion`, or dismiss the posted `finding`."""
    answer, data = _get_answer_or_404(pk), request.POST
    finding = data.get("finding", "")
    with flash_errors(request):
        entry = ReviewInput(
            assertion=data.get("assertion", ""),
            finding=finding,
            score=DISMISS_SCORE if finding else _parse_score(data.get("score", "")),
            rationale=data.get("rationale", ""),
            kind=Review.Kind.OVERRIDE,
        )
        submit_answer_reviews(user=request.user, run=answer.run, answer_id=pk, entries=[entry])
        _flash_gate_status(request, answer.run, "Dismissed." if finding else "Overridden.")
    return _redirect_to_case(request, answer.run, answer.position)


def _parse_score(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise build_field_error("score", "Must be a number from 0 to 100.") from None


@require_permission(PermissionCode.REVIEW)
@require_POST
def withdraw_review(request: SignedInRequest, pk: int) -> HttpResponse:
    item = get_object_or_404(Review.objects.select_related("item__run"), pk=pk).item
    with flash_errors(request):
        withdraw_reviews(user=request.user, run=item.run, review_ids=[pk])
        _flash_gate_status(request, item.run, "Withdrawn.")
    return _redirect_to_case(request, item.run, item.position)


@require_permission(PermissionCode.EDIT)
@require_POST
def add_regression(request: SignedInRequest, pk: int) -> HttpResponse:
    answer = _get_answer_or_404(pk)
    run = answer.run
    is_file_backed = run.file_path and not run.suite.edited_at
    with flash_errors(request):
        key = add_regression_case(run=run, graded=load_graded_answer(run, pk), user=request.user)
        note = " A run of the suite's file uses the file's cases, so add it there too."
        messages.success(
            request, f"Added {format_quoted(key, 200)} to the suite.{note * bool(is_file_backed)}"
        )
    return _redirect_to_case(request, run, answer.position)


@require_safe
def download_regression_case(request: SignedInRequest, pk: int) -> HttpResponse:
    run, format = _get_answer_or_404(pk).run, request.GET.get("as", "jsonl")
    try:
        content_type = _ROW_CONTENT_TYPES[format]
        case = build_regression_case(run=run, graded=load_graded_answer(run, pk), user=request.user)
    except KeyError, ConflictError:
        raise Http404 from None
    file = BytesIO()
    write_cases([orjson.dumps(case).decode()], file, format)
    disposition = content_disposition_header(True, f"regression.{format}")
    headers = {"Content-Disposition": disposition}
    return HttpResponse(
        file.getvalue(), content_type=f"{content_type}; charset=utf-8", headers=headers
    )


@require_permission(PermissionCode.REVIEW)
@require_POST
def start_review_session(request: SignedInRequest) -> HttpResponse:
    review_session = ReviewSession(request)
    review_session.clear_skipped()
    return review_session.redirect_to_next()


@require_permission(PermissionCode.REVIEW)
@require_http_methods(["GET", "HEAD", "POST"])
def rate_item(request: SignedInRequest, pk: int) -> HttpResponse:
    requested_item = get_object_or_404(Item.objects.select_related("run__suite"), pk=pk)
    run = requested_item.run
    review_session = ReviewSession(request)
    is_post = request.method == "POST"
    context: dict[str, Any] = {
        "item": requested_item,
        "item_run": run,
        "review_session": review_session,
        "submitted_texts": [
            text
            for name, text in request.POST.items()
            if text and name.endswith(_TEXT_FIELD_SUFFIXES)
        ],
    }
    try:
        graded = load_graded_answer(run, requested_item.answer_id)
    except ConflictError as conflict:
        # A judge-only retry also removes the grade temporarily.
        context["unavailable_reason"] = (
            str(conflict) if requested_item.replaced else describe_incomplete_run(run)
        )
        return render(request, "review/item.html", context, status=409 if is_post else 200)
    item_factory = ItemFactory(run)
    if is_post:
        try:
            if response := _submit_ratings(
                request, requested_item, graded, item_factory, review_session
            ):
                return response
        except ApplicationError as error:
            context["error_message"] = str(error)
    context |= build_rating_context(request, requested_item, graded, item_factory, review_session)
    return render(
        request, "review/item.html", context, status=409 if "error_message" in context else 200
    )


def _submit_ratings(
    request: SignedInRequest,
    requested_item: Item,
    graded: GradedAnswer,
    item_factory: ItemFactory,
    review_session: ReviewSession,
) -> HttpResponse | None:
    """Save ratings for the posted items, even if now decided. Return None for an invalid form."""
    posted_ids, run = request.POST.getlist("item"), requested_item.run
    items = [
        item for item in Item.objects.filter(answer_id=graded.id) if str(item.pk) in posted_ids
    ]
    if not 0 < len(items) <= MAX_DIMENSIONS:
        return HttpResponseBadRequest()
    forms = [
        dimension.form
        for dimension in build_dimensions(items, graded, item_factory, request.user, request.POST)
    ]
    if not all(form.is_valid() for form in forms):
        return None
    previous_gate = run.gate
    reviews = submit_answer_reviews(
        user=request.user,
        run=run,
        answer_id=graded.id,
        entries=[form.build_entry() for form in forms],
        correction=request.POST.get("correction", ""),
    )
    review_session.record_submission(
        run=run.key,
        item=requested_item.pk,
        reviews=[review.pk for review in reviews],
        key=graded.key,
        answer=graded.id,
        number=graded.position + 1,
        sample=graded.sample + 1,
    )
    status = get_headline_status(run.gate)
    if status != get_headline_status(previous_gate) and not BlindReviewFilter(
        request.user
    ).should_hide_results(run):
        add_message = messages.success if status == "passed" else messages.warning
        add_message(request, f"The gate of {run.suite.name}, run {run.short_key}, is now {status}.")
    return review_session.redirect_to_next()


@require_permission(PermissionCode.REVIEW)
@require_POST
def skip_answer(request: SignedInRequest, pk: int) -> HttpResponse:
    review_session = ReviewSession(request)
    review_session.skip_answer(get_object_or_404(Item, pk=pk).answer_id)
    return review_session.redirect_to_next()


@require_permission(PermissionCode.REVIEW)
@require_POST
def renew_lock(request: SignedInRequest, pk: int) -> HttpResponse:
    """Renew the review lock. The page calls this periodically while the user is active."""
    acquire_review_lock(user=request.user, answer_id=get_object_or_404(Item, pk=pk).answer_id)
    return HttpResponse(status=204)


@require_permission(PermissionCode.REVIEW)
@require_POST
def undo_last_review(request: SignedInRequest) -> HttpResponse:
    review_session = ReviewSession(request)
    submission = review_session.last_submission
    # Another tab may have submitted a review since this page was rendered.
    if (
        not submission
        or str(submission["reviews"][0]) != request.POST.get("review")
        or not (run := Run.objects.filter(key=submission["run"]).first())
    ):
        messages.info(request, "That can no longer be undone here. Withdraw it on the case's page.")
        return review_session.redirect_to_next()
    try:
        withdraw_reviews(
            user=request.user,
            run=run,
            review_ids=submission["reviews"],
            is_still_blind="results_seen" not in submission,
        )
    except ApplicationError as error:
        messages.error(request, str(error))
        return review_session.redirect_to_next()
    review_session.clear_submission()
    messages.info(request, f"Your review of {submission['key']} is withdrawn.")
    return redirect(review_session.build_url("item", submission["item"]))
