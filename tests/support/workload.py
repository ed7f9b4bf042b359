"""A run whose progress a test controls, so that a fault always occurs mid-run."""

import asyncio
import math

from benchmarks.mock_provider import MockProvider
from tests.support.runs import build_live_suite, build_pass_rate_policy
from tests.support.services import wait_until

CONCURRENCY = 4
# The maximum number of calls that are repeated when one process dies.
WORKER_TASK_COUNT = 2 * CONCURRENCY
JUDGED_ASSERTIONS = [
    {"type": "contains", "value": "yes"},
    {"type": "llm_judge", "name": "tone", "criteria": "It is polite."},
]


class Workload:
    """A mock provider that blocks every call after the first `call_limit` until it is released."""

    def __init__(self, http_server):
        self.mock = MockProvider({"*": {"latency_ms": 20}}, [])
        self.url = http_server(self._handle_request) + "/v1"
        self.call_limit, self.call_count, self.expected_call_count = math.inf, 0, 0
        self.in_flight = self.peak_in_flight = 0

    async def _handle_request(self, request):
        await request.read()
        self.call_count = number = self.call_count + 1
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            while number > self.call_limit:
                await asyncio.sleep(0.01)
            return await self.mock.handle_completion(request)
        finally:
            self.in_flight -= 1

    def build_suite(self, case_count, *, judged=False, name="suite", limits=None):
        """Return a suite in which every tenth case fails and the gate passes."""
        inputs = (f"{name} {n}: {'yes' if n % 10 else 'no'}" for n in range(1, case_count + 1))
        provider = {"prices": {"input": 1, "output": 2}, "limits": limits}
        judge = {"judge": "local/judge", "assertions": JUDGED_ASSERTIONS} if judged else {}
        self.expected_call_count += case_count * (2 if judged else 1)
        return build_live_suite(
            self.url,
            *inputs,
            name=name,
            provider=provider,
            policy=build_pass_rate_policy(0.5),
            **judge,
        )

    def set_call_allowance(self, call_count):
        self.call_limit = self.call_count + call_count

    def wait_until_blocked(self, blocked_count=1):
        wait_until(lambda: self.call_count >= self.call_limit + blocked_count)

    def release_calls(self):
        self.call_limit = math.inf

    @property
    def repeated_call_count(self):
        """Counts every call that started, even if its caller died before the response."""
        return self.call_count - self.expected_call_count
