"""What targets, judges and assertions receive: the session, and the answer to evaluate."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.core.answers import Answer, Message, Passage, to_passages
from engine.core.cases import CaseData
from engine.core.exceptions import CallError
from engine.core.images import REFERENCE_PREFIX, DataUrl, to_data_url
from engine.core.results import Finding
from engine.core.think_blocks import ReasoningSeparator
from engine.detectors.scanner import Detectors, JudgedReplies
from engine.providers.settings import JudgeSettings, Provider
from engine.runtime.session import CallSession
lazy from engine.providers.client import ModelClient, ProviderLimiter
lazy from engine.providers.routing import resolve_route

# Returns the image with a digest, or None if there is none.
ImageLoader = Callable[[str], Awaitable[bytes | None]]


class EvaluationSession(CallSession):
    """A session with model clients and detectors. `PlanSession` sets its attributes."""

    providers: Mapping[str, Provider]
    # API keys by provider name. They take precedence over environment variables.
    keys: Mapping[str, str]
    limiter: ProviderLimiter | None
    # The judge of assertions that name none.
    judge: JudgeSettings | None
    detectors: Detectors
    # None if answers are scored with their reasoning.
    reasoning_separator: ReasoningSeparator | None
    image_loader: ImageLoader | None

    def get_model_client(self, reference: str) -> ModelClient:
        """Return the client for "provider/model". Raise UnavailableError if it is unresolvable."""
        return self.get_resource(
            ("model", reference),
            lambda: ModelClient(
                resolve_route(reference, self.providers, self.keys), self, self.limiter
            ),
        )

    async def load_images(self, references: Iterable[str]) -> dict[str, DataUrl]:
        """Return the data URL of each of `references`. Raise CallError if an image is missing."""
        self.check_not_stopped()
        data_urls = {}
        for reference in dict.fromkeys(references):
            digest = reference.removeprefix(REFERENCE_PREFIX)
            if not (content := self.image_loader and await self.image_loader(digest)):
                message = f"The case's image {digest[:12]} is not stored, so no call was made."
                raise CallError("missing_evidence", message, retry=False)
            data_urls[reference] = to_data_url(content)
        return data_urls

    async def load_case_images[C: CaseData](self, case: C) -> C:
        """Return `case` with its images as data URLs. Raise CallError if one is missing."""
        references = case.list_images()
        return case.insert_data_urls(await self.load_images(references)) if references else case

    def split_reasoning(self, answer: Answer) -> Answer:
        separator = self.reasoning_separator
        return separator.split_answer(answer) if separator else answer


@dataclass(slots=True)
class AssertionContext:
    """An answer to a case or, if the 1-based `turn` is set, one reply of its conversation."""

    case: CaseData
    answer: Answer
    output: str
    variables: dict[str, Any]
    detectors: Detectors
    # The findings of the enabled detectors for this answer or reply.
    findings: list[Finding]
    sample: int = 0
    turn: int | None = None
    conversation: Answer | None = None
    judged_replies: JudgedReplies = field(default_factory=dict)

    @property
    def passages(self) -> list[Passage]:
        """The passages that the target reported, even if empty. Otherwise the case's context."""
        reported = self.answer.context
        return to_passages(self.case.context if reported is None else reported)

    @property
    def replies(self) -> list[Answer]:
        """Every reply of the conversation up to and including this one."""
        return ((self.conversation or self.answer).turns or [self.answer])[: self.turn]

    @property
    def transcript(self) -> list[Message]:
        """The messages before this reply, ending with the user's message."""
        return self.case.build_transcript(self.replies[:-1])

    def get_pii_findings(self) -> list[Finding]:
        """Return the findings of the `pii` detector, even if it is disabled."""
        # Rescan a single turn: the limit on the whole conversation may have dropped its findings.
        if self.detectors.settings.pii and self.turn is None:
            return [finding for finding in self.findings if finding["detector"] == "pii"]
        return self.detectors.detect_pii(self.conversation or self.answer, self.turn)
