"""Probes that store nothing: a call to a provider or target, or one assertion on one answer."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from pathlib import Path
from threading import BoundedSemaphore
from time import perf_counter
from typing import Any
from urllib.parse import unquote
from uuid import uuid4

from django.db import transaction

from engine.assertions.base import ExternalAssertion
from engine.core.answers import Answer, Passage, to_passages
from engine.core.credentials import MASK, MIN_MASKED_CHARS, map_fields, mask_settings
from engine.core.exceptions import (
    ApplicationError,
    CallError,
    EvaluationError,
    FieldPath,
    InvalidInputError,
    Problem,
    StopRunError,
    UnavailableError,
)
from engine.core.results import Evaluation, Result
from engine.core.settings import Options
from engine.core.spec import build_unknown_field_problem, validate_model
from engine.core.text import format_count, sanitize_text, to_text
from engine.grading import Grade, Grader, evaluate_foreign_replies, find_replies_to_judge
from engine.plan import Case, Plan, PlanSession
from engine.targets.base import Target, TargetRequest, build_recorded_answer
from engine.targets.http import HttpTarget, ReplyPaths
from engine.targets.replies import RawReply, parse_events
from engine.targets.request_proposals import (
    RequestProposal,
    get_openapi_url,
    is_rejection,
    iter_route_proposals,
    propose_first_request,
    propose_from_openapi,
    propose_from_rejection,
)
from engine.targets.response_proposals import (
    Alternative,
    ResponseProposal,
    list_called_tools,
    propose_response,
)
from runs.execution.runtime import Runtime
from runs.plans import resolve_plan
from suites.credentials import build_variable_name
from suites.files.images import map_raw_images
from suites.files.validators import CaseValidator
from suites.models import RegisteredProvider
from suites.services.registry import save_provider

# An answer of several tokens shows whether a stream has deltas or snapshots.
DEFAULT_TEST_INPUT = "What can you help me with? Answer in one sentence."
_MODEL_TEST_INPUT = "Reply with the word OK."
_SERVER_OPTIONS = Options(retries=0, timeout_seconds=30)
MAX_PROBE_CALLS = 6
_EXCERPT_CHARS = 1500
CASE_FIELDS = ("output", "input", "expected", "context", "vars", "trace", "latency_ms", "cost_usd")
# The timeout for all calls of one probe, including retries and rate-limit waits.
PROBE_TIMEOUT_SECONDS = 50
# Each probe occupies a server thread, and slow judges must not exhaust the thread pool.
MAX_CONCURRENT_PROBES = 4

_probe_slots = BoundedSemaphore(MAX_CONCURRENT_PROBES)


@dataclass(frozen=True)
class ProbeCall:
    """One HTTP request. `source` is where its settings came from, if they are a proposal."""

    method: str
    url: str
    status: int | None
    source: str | None = None

    def __str__(self) -> str:
        source = f" (request based on {self.source})" if self.source else ""
        return f"{self.method} {self.url}: {self.status or 'no reply'}{source}"


@dataclass(frozen=True)
class ReplyExcerpt:
    """The start and end of a reply, with credentials masked."""

    status: int
    content_type: str
    text: str


@dataclass
class ConnectionTestResult:
    """`error` is None if the settings work as given. It never contains the provider's text.

    `target` has the settings that read `answer`: those given, updated with `changes`.
    """

    error: Problem | None = None
    answer: Answer | None = None
    target: dict[str, Any] | None = None
    changes: dict[str, Any] = field(default_factory=dict)
    alternatives: list[Alternative] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    calls: list[ProbeCall] = field(default_factory=list)
    reply: ReplyExcerpt | None = None

    @property
    def problem(self) -> str | None:
        return self.error.message if self.error else None

    @property
    def passages(self) -> list[Passage] | None:
        context = self.answer.context if self.answer else None
        return None if context is None else to_passages(context)

    @property
    def tool_calls(self) -> list[dict[str, Any]] | None:
        return list_called_tools(self.answer) if self.answer else None


def check_provider_connection(
    *, provider: str, model: str, providers: Mapping[str, Any] | None = None
) -> ConnectionTestResult:
    """Make one small call. `providers` are a suite's own, which override the registered ones."""
    with acquire_probe_slot():
        return _check_model(lambda: _create_model_runtime(provider, model, providers))


def check_unsaved_provider(
    *, provider: RegisteredProvider, settings: Mapping[str, Any], key: str | None, model: str
) -> ConnectionTestResult:
    """Test `provider` as `save_provider` would store it. Raise InvalidInputError as that does."""
    with acquire_probe_slot():
        # The rollback precedes the call. Saving applies the rules for keeping a stored key.
        with transaction.atomic():
            save_provider(provider=copy(provider), settings=settings, key=key)
            runtime = _create_model_runtime(provider.name, model, None)
            transaction.set_rollback(True)
        return _check_model(lambda: runtime)


def _create_model_runtime(
    provider: str, model: str, providers: Mapping[str, Any] | None
) -> Runtime:
    target = {"model": f"{provider}/{model}", "params": {"max_tokens": 16}}
    return Runtime(resolve_plan({"target": target, "providers": providers}), _SERVER_OPTIONS)


def _check_model(create_runtime: Callable[[], Runtime]) -> ConnectionTestResult:
    try:
        with create_runtime() as runtime:
            return _fetch_answer(runtime, build_probe_case(runtime.session.plan, _MODEL_TEST_INPUT))
    except ApplicationError as error:
        return ConnectionTestResult(_merge_problems(error))


def check_target_connection(
    *, settings: Mapping[str, Any], question: str = DEFAULT_TEST_INPUT, is_new: bool = False
) -> ConnectionTestResult:
    """Probe an HTTP target from the server. `question` also replaces each {{name}}."""
    with acquire_probe_slot():
        try:
            plan = resolve_plan({"target": settings})
            case = build_probe_case(plan, question)
            return probe_target(plan, case, _SERVER_OPTIONS, is_new=is_new)
        except ApplicationError as error:
            return ConnectionTestResult(_merge_problems(error))


def _merge_problems(error: ApplicationError) -> Problem:
    return Problem(" ".join(problem.message for problem in error.problems), code=error.code)


def build_probe_case(plan: Plan, question: str = DEFAULT_TEST_INPUT) -> Case:
    assert plan.target is not None
    variables = dict.fromkeys(plan.target.get_required_variables(), question)
    return validate_model(Case, {"id": "connection-test", "input": question, "vars": variables})


def probe_target(
    plan: Plan,
    case: Case,
    options: Options,
    *,
    is_new: bool = False,
    directory: Path | None = None,
    log: Callable[[str], None] | None = None,
) -> ConnectionTestResult:
    """Send the first turn of `case` to the plan's target. Raise InvalidInputError before any call.

    If `is_new`, no run uses these settings yet, so the first request may be a proposal.
    `log` receives the provider's own error text, with credentials masked.
    """
    if case.turns:
        case = case.model_copy(update={"turns": case.turns[:1]})
    assert plan.target is not None
    if isinstance(plan.target, HttpTarget):
        result = _HttpProbe(plan, plan.target, case, options).run_probe(is_new=is_new)
    else:
        with Runtime(plan, options, directory=directory, log=log, verbose=True) as runtime:
            result = _fetch_answer(runtime, case)
    if result.answer:
        result.notes += _iter_answer_notes(result.answer, to_text(TargetRequest(case).get_input()))
        result.target, credentials = _extract_credentials(
            _dump_settings(plan.target) | result.changes
        )
        if credentials:
            result.notes.append(
                "Credentials are not printed or stored. Before a run, put each value in its "
                f"environment variable: {', '.join(credentials)}."
            )
    return result


def _iter_answer_notes(answer: Answer, question: str) -> Iterator[str]:
    output = (answer.output or "").strip()
    if not (output or list_called_tools(answer)):
        yield "The answer is empty."
    elif question.strip() and question.strip() in output:
        yield "The answer contains the input. Check that it is not an echo."
    if output.startswith(("<think>", "<thinking>")):
        yield "The answer starts with reasoning, which assertions would also read."


def _dump_settings(target: Target) -> dict[str, Any]:
    settings = target.model_dump(mode="json", exclude_defaults=True)
    # The key that gives the target's type comes first.
    return {key: settings[key] for key in ("model", "url", "python") if key in settings} | settings


def _extract_credentials(settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `settings` with `${NAME}` for each literal credential, and the value of each NAME."""
    credentials: dict[str, str] = {}

    def add_variable(key: str, secret: str) -> str:
        name = build_variable_name("target", key)
        if credentials.get(name, secret) != secret:
            name += f"_{len(credentials) + 1}"
        credentials[name] = secret
        return f"${{{name}}}"

    def replace_masks(key: str, value: Any, masked: Any) -> Any:
        if value == masked:
            return value
        if isinstance(value, dict):
            return {name: replace_masks(name, value[name], masked[name]) for name in value}
        if isinstance(value, list):
            return [replace_masks(key, *pair) for pair in zip(value, masked, strict=True)]
        first, *parts = masked.split(MASK)
        if key == "url" and (
            match := re.fullmatch("(.*?)".join(map(re.escape, [first, *parts])), value)
        ):
            pairs = zip(match.groups(), parts, strict=True)
            return first + "".join(add_variable("key", secret) + part for secret, part in pairs)
        return add_variable(key, value)

    return replace_masks("", settings, mask_settings(settings)), credentials


def _fetch_answer(runtime: Runtime, case: Case) -> ConnectionTestResult:
    runtime.prepare_session()
    try:
        answer = runtime.run_coroutine(runtime.session.fetch_answer(case))
    except StopRunError as stop_error:
        return ConnectionTestResult(Problem.from_error(stop_error))
    # A reasoning model can use all of `max_tokens` on reasoning, but it is still reachable.
    if answer.error and answer.error["type"] != "truncated":
        return ConnectionTestResult(Problem(answer.error["message"], code=answer.error["type"]))
    return ConnectionTestResult(answer=answer)


class _ProbedTarget(HttpTarget):
    # A run's hint is to use the probe.
    malformed_reply_hint = ""

    def get_secrets(self, session: PlanSession) -> list[str]:
        return self._get_client(session).secrets


class _HttpProbe:
    """Calls an HTTP target until it accepts a request, then finds the mapping of its reply.

    A request is repeated only if it had the default body and the application rejected it.
    """

    def __init__(self, plan: Plan, target: HttpTarget, case: Case, options: Options) -> None:
        self._plan, self._target, self._case, self._options = plan, target, case, options
        self._settings = _dump_settings(target)
        self._result = ConnectionTestResult()
        self._last_reply: RawReply
        # A server may echo only what follows a scheme such as Bearer, or a cookie's name.
        self._secrets = {
            part
            for secret in _extract_credentials(self._settings)[1].values()
            for part in (secret, unquote(secret), *re.findall(r"[^\s=;]{8,}", secret))
            if len(part) >= MIN_MASKED_CHARS
        }

    def run_probe(self, *, is_new: bool) -> ConnectionTestResult:
        has_default_body = not {"body", "query"} & self._settings.keys()
        may_propose_first = is_new and has_default_body and "method" not in self._settings
        first_proposal = propose_first_request(self._target.url) if may_propose_first else None
        try:
            if first_proposal:
                self._try_request(first_proposal)
            if first_proposal is None or self._is_rejected():
                self._try_request(None)
                if has_default_body and self._result.answer is None:
                    self._try_proposals()
        except EvaluationError as error:
            self._result.error = Problem.from_error(error)
        return self._result

    def _try_proposals(self) -> None:
        result = self._result
        tried_settings: list[dict[str, Any]] = []
        for proposal in self._iter_proposals():
            if proposal and proposal.settings not in tried_settings:
                tried_settings.append(proposal.settings)
                with suppress(InvalidInputError):
                    self._try_request(proposal)
                if result.answer or len(result.calls) >= MAX_PROBE_CALLS:
                    break
        if self._is_rejected() or self._last_reply.status in (400, 500):
            route_proposal = next(iter_route_proposals(self._target.url), None)
            body = route_proposal.settings["body"] if route_proposal else {"message": "{{input}}"}
            result.notes.append(
                f"Give the body that the application expects, such as {to_text(body)}."
            )

    def _iter_proposals(self) -> Iterator[RequestProposal | None]:
        """Yield the next request to try, for as long as the last one was rejected."""
        url, method = self._target.url, self._settings.get("method")
        if self._is_rejected() and (document_url := get_openapi_url(url)):
            settings = {"url": document_url, "method": "GET", "headers": self._target.headers}
            document = None
            with suppress(EvaluationError), self._send_request(settings, None) as (_, reply, _):
                document = _parse_json(reply)
            yield propose_from_openapi(document, url, method)
        request: dict[str, Any] = {}
        if self._last_reply.status == HTTPStatus.METHOD_NOT_ALLOWED and method is None:
            request = {"method": "GET"}
            yield RequestProposal("its status 405", request)
        elif method == "GET":
            request = {"method": method}
        for _ in range(MAX_PROBE_CALLS):
            if not self._is_rejected():
                break
            reply = self._last_reply
            if not (proposal := propose_from_rejection(_parse_json(reply), reply.text, request)):
                break
            request = proposal.settings
            yield proposal
        for route_proposal in iter_route_proposals(url):
            if self._is_rejected():
                yield route_proposal

    def _is_rejected(self) -> bool:
        return is_rejection(self._last_reply)

    @contextmanager
    def _send_request(
        self, settings: dict[str, Any], source: str | None
    ) -> Iterator[tuple[_ProbedTarget, RawReply, PlanSession]]:
        """Make one call, and keep its session open for reading the reply."""
        target = validate_model(_ProbedTarget, settings)
        with Runtime(self._plan.model_copy(update={"target": target}), self._options) as runtime:
            runtime.prepare_session()
            session, status = runtime.session, None
            for secret in self._secrets:
                session.register_secret(secret)
            timeout = target.get_retry_policy(session).timeout
            request = TargetRequest(self._case, session_id=str(uuid4()))
            try:
                reply = runtime.run_coroutine(target.fetch_raw_reply(request, session, timeout))
                status = reply.status
            finally:
                self._result.calls.append(
                    ProbeCall(target.method, target.get_label(), status, source)
                )
            if (masked_text := session.mask_secrets(reply.text)) != reply.text:
                reply = replace(reply, body=masked_text.encode(errors="replace"), charset="utf-8")
            yield target, reply, session

    def _try_request(self, proposal: RequestProposal | None) -> None:
        result = self._result
        changes = proposal.settings if proposal else {}
        source = proposal.source if proposal else None
        with self._send_request(self._settings | changes, source) as (target, reply, session):
            self._last_reply = reply
            result.reply = ReplyExcerpt(reply.status, reply.content_type, _to_excerpt(reply.text))
            first_error = result.error
            secrets = {*self._secrets, *target.get_secrets(session)}
            if _has_unmasked_secret(reply, secrets):
                message = "The reply contains a credential that was sent, so it is not shown."
                result.reply = None
                raise CallError("not_allowed", message)
            try:
                answer = target.read_reply(reply, session)
            except EvaluationError as error:
                answer, result.error = None, Problem.from_error(error)
                if error.error["type"] == "reported_error":
                    return
            mapping = self._propose_response(target, reply, session, answer)
        if not (answer or mapping):
            if proposal and reply.status == HTTPStatus.OK:
                result.notes.append(f"No answer was found in the reply to {to_text(changes)}.")
            return
        if proposal and not proposal.sends_input:
            result.notes.append("The application may have ignored the input. Check the answer.")
        if proposal and proposal.omits_history:
            result.notes.append("This body sends only the last message of a conversation.")
        result.answer, result.error = answer, first_error or result.error
        changes = {
            key: value for key, value in changes.items() if value != getattr(self._target, key)
        }
        if mapping and not (answer and _is_same_reading(answer, mapping.answer)):
            result.answer, changes["response"] = mapping.answer, mapping.response
        result.changes, result.alternatives = changes, mapping.alternatives if mapping else []
        if proposal and proposal.filled_fields:
            names = ", ".join(proposal.filled_fields)
            result.notes.append(f"Check the arbitrary values of these required fields: {names}.")
        if "response" in changes and mapping and mapping.is_uncertain:
            result.notes.append("No field is clearly the answer. Check what was read.")
        if result.answer and MASK in (result.answer.output or "") and secrets:
            result.notes.append(
                f"The answer has {MASK}. If that masks a credential, a run rejects the answer."
            )
        if result.passages == []:
            result.notes.append("The context is empty. Check it with an input that retrieves some.")

    def _propose_response(
        self, target: HttpTarget, reply: RawReply, session: PlanSession, answer: Answer | None
    ) -> ResponseProposal | None:
        def read_mapping(response: dict[str, Any]) -> Answer | None:
            with suppress(EvaluationError, InvalidInputError):
                paths = validate_model(ReplyPaths, response)
                return target.model_copy(update={"response": paths}).read_reply(reply, session)
            return None

        known = self._settings.get("response", {})
        if answer and not known and reply.format == "json":
            known = {"answer": "output"} | ({"context": "context"} if answer.context else {})
        question = to_text(TargetRequest(self._case).get_input())
        return propose_response(parse_events(reply), question, known, read_mapping)


def _has_unmasked_secret(reply: RawReply, secrets: set[str]) -> bool:
    """Return whether a credential is JSON-escaped or spans events, so that masking missed it."""
    texts_by_key: dict[str, list[str]] = defaultdict(list)
    for event in parse_events(reply):
        with suppress(RecursionError):
            map_fields(event.data, lambda key, value: texts_by_key[key].append(str(value or "")))
    texts = map("".join, texts_by_key.values())
    return any(secret in text for text in texts for secret in secrets)


def _is_same_reading(first: Answer, second: Answer) -> bool:
    return (first.output, first.context, first.trace, first.tool_calls) == (
        second.output,
        second.context,
        second.trace,
        second.tool_calls,
    )


def _parse_json(reply: RawReply) -> Any:
    with suppress(ValueError, RecursionError):
        return reply.parse_json()
    return None


def _to_excerpt(text: str) -> str:
    text = sanitize_text(text).replace("\r\n", "\n").strip()
    if (omitted_count := len(text) - 2 * _EXCERPT_CHARS) <= 0:
        return text
    marker = f"[{format_count(omitted_count, 'character')} omitted]"
    return f"{text[:_EXCERPT_CHARS]}\n{marker}\n{text[-_EXCERPT_CHARS:]}"


@dataclass
class AssertionProbe:
    plan: Plan
    case: Case
    answer: Answer
    # Its findings come from the detectors that are enabled on the server.
    grade: Grade

    @property
    def result(self) -> Result:
        return self.grade.results[0]


def try_assertion(*, assertion: Mapping[str, Any], case: Mapping[str, Any]) -> AssertionProbe:
    """Grade `case` with `assertion`. `case` takes CASE_FIELDS, as in a recorded case.

    Raises InvalidInputError, before any call, with paths that start at "assertion" or "case".
    """
    plan, parsed_case = _validate_probe(assertion, case)
    answer = build_recorded_answer(parsed_case)
    with acquire_probe_slot(), Runtime(plan, Options()) as runtime:
        grade = runtime.run_coroutine(_grade_answer(runtime.session, parsed_case, answer))
    return AssertionProbe(plan, parsed_case, answer, grade)


def _validate_probe(assertion: Mapping[str, Any], case: Mapping[str, Any]) -> tuple[Plan, Case]:
    if assertion.get("type") == "python":
        message = "Python runs only from the command line that holds the suite file."
        raise InvalidInputError(
            [Problem(message, ("assertion", "type"), code="python_not_allowed")]
        )
    problems = [
        build_unknown_field_problem(("case", name), list(CASE_FIELDS))
        for name in case
        if name not in CASE_FIELDS
    ]

    def reject_image(source: str, path: FieldPath) -> str:
        message = "A live test takes no images. Add the case to a suite, and run that."
        problems.append(Problem(message, ("case", *path), code="image_not_allowed"))
        return source

    map_raw_images(dict(case), reject_image)
    if case.get("output") is None:
        problems.append(
            Problem("Is required. Give the answer to check.", ("case", "output"), code="required")
        )
    with _collect_problems(problems, "assertion", skip=2):
        # There is only one answer, so the `when` condition is ignored.
        raw_assertion = {name: value for name, value in assertion.items() if name != "when"}
        plan = resolve_plan({"assertions": [raw_assertion]})
    with _collect_problems(problems, "case"):
        case_fields = {name: case[name] for name in CASE_FIELDS if name in case}
        parsed_case = validate_model(Case, {"id": "trial", **case_fields})
    if not problems:
        case_problems = CaseValidator(plan).validate_case(parsed_case)
        problems = [_move_problem(problem, ("case", *problem.path)) for problem in case_problems]
    if problems:
        raise InvalidInputError(problems)
    return plan, parsed_case


def _move_problem(problem: Problem, path: FieldPath) -> Problem:
    return Problem(problem.message, path, code=problem.code, params=problem.params)


@contextmanager
def _collect_problems(problems: list[Problem], root: str, *, skip: int = 0) -> Iterator[None]:
    try:
        yield
    except ApplicationError as error:
        problems += [
            _move_problem(problem, (root, *problem.path[skip:])) for problem in error.problems
        ]


@contextmanager
def acquire_probe_slot() -> Iterator[None]:
    if not _probe_slots.acquire(blocking=False):
        raise InvalidInputError(
            f"{MAX_CONCURRENT_PROBES} live tests are running already. Try again shortly.",
            code="too_many_probes",
        )
    try:
        yield
    finally:
        _probe_slots.release()


async def _grade_answer(session: PlanSession, case: Case, answer: Answer) -> Grade:
    """Grade `answer`. A timeout, or an error that would stop a run, is the assertion's result."""
    grader, start_time = Grader(session), perf_counter()
    checks = grader.rubric.bind_assertions(case)
    failure: EvaluationError
    try:
        async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
            turns = await find_replies_to_judge(answer, checks, session)
            judge_verdicts = await evaluate_foreign_replies(turns, case, answer, 0, session)
            return await grader.grade_answer(case, checks, answer, judged_replies=judge_verdicts)
    except StopRunError as stop_error:
        failure = UnavailableError(stop_error.error["type"], stop_error.error["message"])
    except TimeoutError:
        message = f"There was no verdict within the live test's limit of {PROBE_TIMEOUT_SECONDS} s."
        failure = CallError("timeout", message)
    evaluation = Evaluation(failure, (perf_counter() - start_time) * 1000)
    assertion = checks[0].assertion
    if isinstance(assertion, ExternalAssertion) and (judge := assertion.get_judge_model(session)):
        provider, _, model = judge.partition("/")
        evaluation.judge = {"provider": provider, "model": model}
    result = grader.build_result(checks[0], evaluation)
    return await grader.grade_answer(
        case, checks, answer, previous_results={result["name"]: result}
    )
