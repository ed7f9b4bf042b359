"""The additional endpoints that `evalworks run --server` uses."""

from uuid import UUID

from rest_framework.request import Request

from accounts.permissions import PermissionCode
from api.base import ApiView, define_operation
from api.lookups import get_run_or_404
from api.serializers.runs import (
    MissingImages,
    RemoteCaller,
    RemoteReceipt,
    RemoteRun,
    SentImages,
    UnansweredPage,
    UnansweredQuery,
)
from engine.core.exceptions import InvalidInputError, InvalidValueError, Problem
from engine.core.limits import MAX_CASES
from engine.core.usage import FIXED_POINT_SCALE
from review.services.queue import describe_pending_work
from runs.gates.services import get_retried_positions
from runs.models import RemoteClient, Run
from runs.reports.report import Report
from runs.services.remote import (
    list_unanswered_cases,
    resume_remote_run,
    start_remote_run,
    store_answers,
    store_case_page,
)
from runs.services.schemas import RemoteResume, RemoteStart, SentAnswers, SentCases
from suites.case_sets import store_uploaded_images
from suites.files.images import decode_data_url


class RemoteUploadView(ApiView):
    @define_operation("remote_upload", PermissionCode.EDIT, body=SentCases, status=204)
    def put(self, request: Request, upload: UUID, page: int, body: SentCases) -> None:
        """Upload a page of a suite file's cases.

        Pages are numbered from 0, and are kept for a day.
        """
        if page >= MAX_CASES:
            raise InvalidInputError(f"`page` must be below {MAX_CASES:,}.", code="too_many_pages")
        store_case_page(user=self.user, upload=upload, number=page, cases=body.cases)


class RemoteImagesView(ApiView):
    @define_operation("remote_images", PermissionCode.EDIT, body=SentImages, response=MissingImages)
    def post(self, request: Request, body: SentImages) -> MissingImages:
        """Upload the images of a suite file's cases, and list those that the server lacks.

        An image that no run uses is kept for a day.
        """
        try:
            contents = [*map(decode_data_url, body.images)]
        except InvalidValueError as error:
            raise InvalidInputError([Problem.from_error(error, ("images",))]) from None
        return MissingImages(missing=store_uploaded_images(contents=contents, digests=body.digests))


class RemoteStartView(ApiView):
    @define_operation(
        "remote_start", PermissionCode.EDIT, body=RemoteStart, response=RemoteRun, status=202
    )
    def post(self, request: Request, body: RemoteStart) -> RemoteRun:
        """Start a run of uploaded cases. The client calls its target and submits the answers."""
        return _serialize_remote_run(*start_remote_run(user=self.user, request=body))


class RemoteProgressView(ApiView):
    @define_operation("remote_progress", PermissionCode.VIEW, response=RemoteRun)
    def get(self, request: Request, run: str) -> RemoteRun:
        """Read the progress of any run, and what its gate is waiting for."""
        return _serialize_remote_run(get_run_or_404(run))


class RemoteResumeView(ApiView):
    @define_operation("remote_resume", PermissionCode.EDIT, body=RemoteResume, response=RemoteRun)
    def post(self, request: Request, run: str, body: RemoteResume) -> RemoteRun:
        """Resume a remote run.

        Repeating the request with the same `caller` has no further effect.
        """
        stored_run = get_run_or_404(run)
        resume_remote_run(
            run=stored_run, user=self.user, client_key=body.caller, changes=body.changes
        )
        return _serialize_remote_run(stored_run)


class RemoteAnswersView(ApiView):
    @define_operation(
        "remote_unanswered", PermissionCode.EDIT, query=UnansweredQuery, response=UnansweredPage
    )
    def get(self, request: Request, run: str, query: UnansweredQuery) -> UnansweredPage:
        """List the cases and samples that the client has not yet answered."""
        cases, next_start = list_unanswered_cases(run=get_run_or_404(run), start=query.start)
        return UnansweredPage.model_validate({"cases": cases, "next": next_start})

    @define_operation(
        "remote_answer", PermissionCode.EDIT, body=SentAnswers, response=RemoteReceipt
    )
    def post(self, request: Request, run: str, body: SentAnswers) -> RemoteReceipt:
        """Submit answers.

        Only the run's creator may do so, and a run that receives no requests is stopped.
        """
        stored_run = get_run_or_404(run)
        store_answers(run=stored_run, user=self.user, batch=body)
        return RemoteReceipt(
            state=stored_run.state, spent_usd=stored_run.cost_picousd / FIXED_POINT_SCALE
        )


def _serialize_remote_run(run: Run, warnings: list[str] | None = None) -> RemoteRun:
    # First, because this reloads `run`: the other fields must not be older than `awaited`.
    awaited = describe_pending_work(run)
    client = RemoteClient.objects.filter(run=run).first() if run.is_awaiting_client else None
    return RemoteRun(
        id=run.key,
        suite=run.suite.name,
        target=run.target,
        state=run.state,
        stop_message=(run.stop_reason or {}).get("message"),
        cases=run.case_count,
        statuses=Report(run).summary["statuses"],
        retried_cases=len(get_retried_positions(run)),
        spent_usd=run.cost_picousd / FIXED_POINT_SCALE,
        options=run.options,
        awaited=awaited,
        caller=RemoteCaller.model_validate(client) if client else None,
        warnings=warnings or [],
    )
