"""The interface that the local and server clients share."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from threading import Event
from typing import Any, TypedDict

from evalworks.reports import AssertionResult, Policy, PolicyResult, Report

SuiteName = str | os.PathLike[str]


class EvalworksError(Exception):
    """An invalid call, or Evalworks is unreachable. A failed gate does not raise this."""


class RunOverrides(TypedDict):
    target: str | None
    judge: str | None
    samples: int | None
    metadata: Mapping[str, str]
    limit: int | None
    concurrency: int | None


class Client(ABC):
    def run(
        self,
        suite: SuiteName,
        *,
        target: str | None = None,
        judge: str | None = None,
        samples: int | None = None,
        metadata: Mapping[str, str] | None = None,
        limit: int | None = None,
        concurrency: int | None = None,
        cancel: Event | None = None,
    ) -> Report:
        """Run a suite file, or a stored suite by name. Setting `cancel` cancels the run."""
        overrides = RunOverrides(
            target=target,
            judge=judge,
            samples=samples,
            metadata=metadata or {},
            limit=limit,
            concurrency=concurrency,
        )
        return self._run_suite(os.fspath(suite), overrides, cancel or Event())

    async def arun(self, suite: SuiteName, **overrides: Any) -> Report:
        """Run a suite like `run`, asynchronously. Cancelling the task cancels the run."""
        cancel = Event()
        try:
            return await asyncio.to_thread(self.run, suite, cancel=cancel, **overrides)
        finally:
            cancel.set()

    @abstractmethod
    def _run_suite(self, suite: str, overrides: RunOverrides, cancel: Event) -> Report: ...

    @abstractmethod
    def evaluate(self, output: str, assertion: Mapping[str, Any], **case: Any) -> AssertionResult:
        """Score one output. `case` may give `input`, `expected`, `context`, `vars` or `trace`."""

    @abstractmethod
    def create_policy(self, suite: str, definition: Mapping[str, Any], note: str = "") -> Policy:
        """Create and activate the next policy version of `suite`."""

    @abstractmethod
    def list_policies(self, suite: str) -> list[Policy]:
        """Return the policy versions of `suite`, newest first."""

    @abstractmethod
    def evaluate_policy(self, run_id: str, definition: Mapping[str, Any]) -> PolicyResult:
        """Evaluate `definition` on a run. A malformed definition has the status `invalid`."""
