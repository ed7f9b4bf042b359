"""The synchronous entry point to the executor."""

import asyncio
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

lazy import uvloop

from engine.assertions.base import ExternalAssertion
from engine.core.exceptions import ApplicationError, InvalidInputError, Problem, UnavailableError
from engine.core.settings import Options
from engine.plan import Plan, PlanSession
from runs.execution.database import DatabaseThread, call_with_reconnect
from runs.execution.executor import Executor, ProgressCallback
from runs.execution.limiter import SharedLimiter
from runs.models import Run
from runs.plans import load_options, load_plan, load_provider_keys
from suites.case_sets import read_image


def create_event_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


async def prepare_session(
    session: PlanSession, called_assertions: Sequence[ExternalAssertion], *, include_target: bool
) -> None:
    """Raise InvalidInputError, before any call, if the target or an evaluator is unusable."""
    target = session.plan.target if include_target else None
    problems: list[Problem] = []
    for prepare_step in [assertion.prepare_evaluator for assertion in called_assertions] + (
        [target.prepare_session] if target else []
    ):
        try:
            await prepare_step(session)
        except ApplicationError as error:
            problems += error.problems
    if problems:
        raise InvalidInputError(dict.fromkeys(problems))


class Runtime:
    """An event loop, an engine session and a database thread, open for one plan."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        *,
        directory: Path | None = None,
        log: Callable[[str], None] | None = None,
        verbose: bool = False,
    ) -> None:
        """Create a runtime. Python targets and evaluators require the suite file's `directory`."""
        self._runner = asyncio.Runner(loop_factory=create_event_loop)
        self._database = DatabaseThread()
        keys, limiter = load_provider_keys(plan), SharedLimiter(self._database)
        self.session = PlanSession(
            plan,
            options,
            suite_directory=directory,
            keys=keys,
            log=log,
            verbose=verbose,
            limiter=limiter,
            image_loader=self._load_image,
        )
        self.session.get_resource(SharedLimiter, lambda: limiter)

    @classmethod
    def from_run(cls, run: Run, **kwargs: Any) -> Self:
        return cls(load_plan(run), load_options(run), **kwargs)

    def __enter__(self) -> Self:
        self.run_coroutine(self.session.__aenter__())
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self.run_coroutine(self.session.__aexit__(error_type, error, traceback))
        finally:
            self._database.close()
            self._runner.close()

    def run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._runner.run(coroutine)

    def prepare_session(
        self, called_assertions: Sequence[ExternalAssertion] = (), *, include_target: bool = True
    ) -> None:
        self.run_coroutine(
            prepare_session(self.session, called_assertions, include_target=include_target)
        )

    def execute_run(
        self,
        run: Run,
        *,
        progress: ProgressCallback | None = None,
        should_yield: Callable[[], bool] = lambda: False,
    ) -> None:
        """Execute `run` until no chunk is left to claim, then reload it from the database."""
        self.run_coroutine(self._load_judge())
        executor = Executor(
            run, self.session, self._database, progress=progress, should_yield=should_yield
        )
        self.run_coroutine(executor.run())
        self.run_coroutine(self._reload_run(run))

    async def _load_image(self, digest: str) -> bytes | None:
        return await self._database.submit_call(call_with_reconnect, partial(read_image, digest))

    async def _reload_run(self, run: Run) -> None:
        """Reload `run` on the database thread.

        The calling thread may have closed its connection.
        """
        await self._database.submit_call(call_with_reconnect, run.refresh_from_db)

    async def _load_judge(self) -> None:
        """Load the judge model early, so that loading its price list adds to no call's latency."""
        judge = self.session.plan.judge
        if judge and self.session.plan.target:
            with suppress(UnavailableError):
                self.session.get_model_client(judge.model)
