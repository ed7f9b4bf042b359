"""The results that the client returns. An unmeasured value is None."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

Json = dict[str, Any]
GateStatus = Literal["passed", "failed", "unavailable"]

_MAX_LISTED_CASES = 5


class AssertionResult(TypedDict):
    type: str
    name: str
    passed: bool
    score: float | None
    reason: str
    details: Json
    evaluator: Json


class Policy(TypedDict):
    id: str
    version: int
    author: str | None
    note: str
    created_at: str
    definition: Json


class _PolicyResult(TypedDict):
    status: GateStatus | Literal["invalid"]
    passed: bool
    rules: list[Json]


class PolicyResult(_PolicyResult, total=False):
    errors: list[str]


@dataclass(frozen=True, repr=False)
class Report:
    """A run's report. `data` is the complete JSON report."""

    data: Json
    # What the command printed, including the tracebacks of Python targets and evaluators.
    stderr: str = field(default="", compare=False)

    def __repr__(self) -> str:
        return f"<Report {self.run_id[:8]} {self.status}>"

    def __bool__(self) -> bool:
        """Return `passed`, so that `assert client.run(...)` fails unless the gate passed."""
        return self.passed

    @property
    def run_id(self) -> str:
        return str(self.data["run_id"])

    @property
    def passed(self) -> bool:
        return bool(self.data["passed"])

    @property
    def status(self) -> GateStatus:
        status: GateStatus = self.data["status"]
        return status

    @property
    def verdict(self) -> str | None:
        verdict: str | None = self.data["verdict"]
        return verdict

    @property
    def summary(self) -> Json:
        return dict(self.data["summary"])

    @property
    def cases(self) -> list[Json]:
        cases: list[Json] = self.data["cases"]
        return cases

    @property
    def reasons(self) -> list[str]:
        """Why the gate did not pass: its rules, then the first cases. No answer is quoted."""
        return [] if self.passed else list(self._iter_reasons())

    def _iter_reasons(self) -> Iterator[str]:
        if self.data["state"] != "completed":
            message = (self.data["stop_reason"] or {}).get("message", "")
            yield f"The run is {self.data['state']}. {message}".strip()
        policy = self.data["quality_policy"] or {"rules": []}
        for rule in (*policy["rules"], *self.data["guards"]):
            if not rule["passed"]:
                yield _format_rule(rule)
        not_passed = [case for case in self.data["cases"] if case["status"] != "passed"]
        for case in not_passed[:_MAX_LISTED_CASES]:
            results = (result for sample in case["samples"] for result in sample["assertions"])
            names = ", ".join(
                dict.fromkeys(result["name"] for result in results if not result["passed"])
            )
            yield f"Case {case['id']} is {case['status']}" + (f": {names}" if names else "")
        if len(not_passed) > _MAX_LISTED_CASES:
            yield f"And {len(not_passed) - _MAX_LISTED_CASES} more cases."


def _format_rule(rule: Json) -> str:
    actual = "not measured" if rule["actual"] is None else f"{rule['actual']:.9g}"
    bounds = "".join(f", {side} {rule[side]:g}" for side in ("minimum", "maximum") if side in rule)
    reason = f". {rule['reason']}" if "reason" in rule else ""
    return f"Rule {rule['id']} is {rule['status']}: {actual}{bounds}{reason}"
