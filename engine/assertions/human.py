"""The `human` assertion, which reviewers score."""

from pydantic import Field, field_validator

from engine.assertions.base import Assertion
from engine.core.limits import MAX_REVIEWERS
from engine.core.spec import Name, Text, Threshold


class Human(Assertion):
    """Reviewers rate the answer from 1 to 5 in the review queue. It is pending until then."""

    type_name = "human"
    method = "human"
    scale = "rating"
    template_fields = ("criteria",)

    threshold: Threshold = Field(
        75, description="The lowest score that passes. A rating of 4 is 75."
    )
    criteria: Text = Field("", description="The criteria that reviewers rate the answer on.")
    labels: list[Name] = Field(
        [], max_length=20, description="Labels that a reviewer may add, such as too_formal."
    )
    reviewers: int = Field(
        1,
        ge=1,
        le=MAX_REVIEWERS,
        description="The number of reviewers who rate the answer independently.",
    )

    @field_validator("labels")
    @classmethod
    def _deduplicate_labels(cls, labels: list[str]) -> list[str]:
        return list(dict.fromkeys(labels))
