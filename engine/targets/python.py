"""A target that is a user's Python function."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from uuid import uuid4

from pydantic import Field

from engine.context import EvaluationSession
from engine.core.answers import Answer
from engine.core.exceptions import StopRunError, UnavailableError
from engine.core.spec import Text
from engine.subprocesses.pool import FunctionName, ProcessPool
from engine.targets.base import ApplicationTarget, TargetRequest


class PythonTarget(ApplicationTarget):
    """A function, sync or async, that takes the input and returns the answer."""

    default_timeout = None

    python: FunctionName = Field(
        description="The function, as module:function or file.py:function."
    )
    interpreter: Text | None = Field(
        None, description="The Python interpreter that runs the function."
    )

    def get_label(self) -> str:
        return self.python

    async def prepare_session(self, session: EvaluationSession) -> None:
        await self._get_pool(session).load_function(("target", "python"))

    @asynccontextmanager
    async def open_conversation(
        self, session_id: str, session: EvaluationSession
    ) -> AsyncIterator[None]:
        with _stop_if_unavailable(session):
            async with self._get_pool(session).pin_conversation(session_id):
                yield

    async def fetch_reply(
        self, request: TargetRequest, session: EvaluationSession, timeout: float | None
    ) -> Answer:
        keywords = {
            "case": request.case.to_function_argument(),
            "messages": request.get_messages(),
            "session_id": request.session_id or str(uuid4()),
        }
        with _stop_if_unavailable(session):
            reply = await self._get_pool(session).call_function(request.get_input(), keywords)
        if "unsendable" in reply:
            expected = "Expected text, or a mapping of JSON values."
            raise self.stop_on_malformed_reply(expected, session, reply["unsendable"])
        value = reply["value"]
        value = {"output": value} if isinstance(value, str) else value
        return self.parse_answer(value, reply["ms"], session)

    def _get_pool(self, session: EvaluationSession) -> ProcessPool:
        return ProcessPool.get_shared(
            self.python, session, self.get_retry_policy(session).timeout, self.interpreter
        )


@contextmanager
def _stop_if_unavailable(session: EvaluationSession) -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        stop_error = StopRunError(error.error["type"], str(error), detail=error.detail)
        session.stop_run(stop_error)
        raise stop_error from None
