"""Settings for run execution, sampling and review."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal, Self

from pydantic import Field, model_validator

from engine.core.exceptions import InvalidValueError
from engine.core.limits import MAX_SAMPLES
from engine.core.results import Status
from engine.core.spec import Amount, Ratio, Spec


class Options(Spec):
    concurrency: int = Field(8, ge=1, le=1024)
    # None selects the default of each kind of call.
    retries: int | None = Field(None, ge=0, le=20)
    retry_backoff: float | None = Field(None, ge=0, le=600)
    timeout_seconds: float | None = Field(None, gt=0, le=86_400)
    max_cost_usd: Amount | None = None
    reuse: bool = False


class ReviewSettings(Spec):
    critical_findings: bool = Field(
        False, description="Queue critical findings, to be confirmed or dismissed."
    )
    agreement_below: Ratio = Field(
        0, description="Queue judge results whose sample agreement is below this ratio (0 to 1)."
    )
    audit: Ratio = Field(
        0, description="The ratio of judged answers (0 to 1) that reviewers rate blind."
    )
    seed: int = Field(
        0, ge=0, le=2**31, description="The random seed that selects the audit sample."
    )


class Sampling(Spec):
    samples: int = Field(
        1, ge=1, le=MAX_SAMPLES, description="The number of answers to request per case."
    )
    reducer: Literal["all", "any", "majority", "minimum_pass_rate"] = Field(
        "all", description="How many samples must pass for the case to pass."
    )
    minimum_pass_rate: Ratio | None = Field(
        None, description="The ratio of samples that must pass, for reducer: minimum_pass_rate."
    )

    @model_validator(mode="after")
    def _validate_minimum_pass_rate(self) -> Self:
        if (self.reducer == "minimum_pass_rate") != (self.minimum_pass_rate is not None):
            raise InvalidValueError(
                "Set minimum_pass_rate together with reducer: minimum_pass_rate.",
                code="required_together",
            )
        if self.minimum_pass_rate == 0:
            raise InvalidValueError(
                "A minimum_pass_rate of 0 would pass unanswered cases. Increase it.",
                code="zero_pass_rate",
            )
        return self

    def get_required_pass_count(self) -> int:
        if self.minimum_pass_rate is not None:
            return math.ceil(Fraction(str(self.minimum_pass_rate)) * self.samples)
        return {"all": self.samples, "any": 1, "majority": self.samples // 2 + 1}[self.reducer]

    def reduce_statuses(self, statuses: Sequence[Status]) -> Status:
        """Return the case status. It is undecided only if undecided samples could change it."""
        if len(statuses) == 1:
            return statuses[0]
        passed_count, required_count = statuses.count("passed"), self.get_required_pass_count()
        if passed_count >= required_count:
            return "passed"
        if (
            passed_count + statuses.count("unavailable") + statuses.count("pending")
            >= required_count
        ):
            return "unavailable" if "unavailable" in statuses else "pending"
        if "failed" in statuses:
            return "failed"
        return "error" if "error" in statuses else "timed_out"
