"""A target's answer for one sample of one case."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag
from typing_extensions import TypedDict

from engine.core.exceptions import Error
from engine.core.images import Content
from engine.core.spec import Amount, Text, to_storable
from engine.core.text import is_blank
from engine.core.usage import CostSource, Usage

TargetStatus = Literal["ok", "timed_out", "error"]
# "malformed": the provider rejected what the model generated, such as a broken tool call.
# "max_steps": a tool loop reached its limit with no final answer.
Finish = Literal["stop", "tool_calls", "length", "refused", "malformed", "max_steps"]
# A reply with one of these finishes fails its sample, for this reason, and ends its conversation.
FAILURE_REASONS: dict[Finish | None, str] = {
    "malformed": "The generation was malformed.",
    "max_steps": "The model gave no final answer within max_steps.",
}


class Message(TypedDict):
    """One message of a chat history."""

    role: Annotated[
        Literal["system", "user", "assistant"], Field(description="The author of the message.")
    ]
    content: Annotated[Content, Field(description="Text, or a list of text and image parts.")]


@dataclass(slots=True)
class Passage:
    """One context passage, such as a retrieved chunk."""

    text: Annotated[Text, Field(description="The text of the passage.")]
    id: Annotated[Text | None, Field(description="The ID of its source document.")] = None


def _rename_text_key(passage: Any) -> Any:
    """Move a passage's text to `text`. LangChain, for one, has it under `page_content`."""
    if isinstance(passage, dict) and passage.get("text") is None:
        for text_key in ("content", "page_content", "pageContent"):
            if (text := passage.get(text_key)) is not None:
                return {key: passage[key] for key in passage if key != text_key} | {"text": text}
    return passage


def _normalize_context(value: Any) -> Any:
    passages = [value] if isinstance(value, str | dict) else value
    return list(map(_rename_text_key, passages)) if isinstance(passages, list) else passages


# Tags in angle brackets are omitted from error paths.
Context = Annotated[
    list[
        Annotated[
            Annotated[Text, Tag("<text>")] | Annotated[Passage, Tag("<passage>")],
            Discriminator(lambda v: "<passage>" if isinstance(v, dict | Passage) else "<text>"),
        ]
    ],
    BeforeValidator(_normalize_context),
]


def to_passages(context: list[str | Passage] | None) -> list[Passage]:
    return [Passage(item) if isinstance(item, str) else item for item in context or ()]


def _sanitize_reported(value: Any) -> Any:
    return to_storable(value, reported=True)


_Reported = Annotated[Any, BeforeValidator(_sanitize_reported)]
_ReportedObject = Annotated[
    dict[str, Any],
    BeforeValidator(lambda value: {} if value is None else _sanitize_reported(value)),
]


@dataclass(slots=True)
class Span:
    """One step that the target ran. A tool's arguments are `attributes["tool_args"]`."""

    __pydantic_config__ = ConfigDict(extra="ignore")

    tool_name: Annotated[
        Text | None, Field(description="The tool's name, if the step is a tool call.")
    ] = None
    name: Annotated[Text | None, Field(description="The name of the step.")] = None
    attributes: Annotated[
        _ReportedObject, Field(description="Other data of the step, such as tool_args.")
    ] = field(default_factory=dict)
    status: Annotated[Literal["ok", "error"], Field(description="Whether the step succeeded.")] = (
        "ok"
    )
    result: Annotated[_Reported, Field(description="The value that the step returned.")] = None


@dataclass(slots=True)
class Trace:
    """The steps, latency and cost that the target reported for one answer."""

    __pydantic_config__ = ConfigDict(extra="ignore", allow_inf_nan=False)

    trace_id: Annotated[
        Text | None, Field(description="The ID of the trace in the target's tracing system.")
    ] = None
    spans: Annotated[
        list[Span] | None,
        Field(description="The steps in order. [] means that none ran; null means unknown."),
    ] = None
    total_latency_ms: Annotated[
        Amount | None, Field(description="The total latency, in milliseconds.")
    ] = None
    estimated_cost_usd: Annotated[
        Amount | None, Field(description="The total cost, in US dollars.")
    ] = None
    cost_source: Annotated[
        CostSource | None, Field(description="Whether the cost was measured or estimated.")
    ] = None
    metadata: Annotated[
        _ReportedObject, Field(description="Other data of the trace, such as turn_count.")
    ] = field(default_factory=dict)


@dataclass(slots=True)
class ToolCall:
    """A call that a model requested. It is not executed. Unparsable arguments stay as text."""

    name: str
    arguments: Any
    id: str | None = None


@dataclass(slots=True)
class Answer:
    """A target's answer. `output` is None if and only if the target never answered.

    For a conversation, `turns` holds each reply, `output` is the last reply, and latency, usage,
    trace and tool calls cover all turns. An interrupted conversation has the replies so far.
    Its `ttft_ms` is the slowest turn's. An interrupted tool loop has the spans so far, and the
    `finish` of its last completed step.
    """

    output: str | None
    target_status: TargetStatus = "ok"
    target_attempts: int = 1
    error: Error | None = None
    latency_ms: float | None = None
    usage: Usage = field(default_factory=Usage)
    finish: Finish | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    context: Context | None = None
    trace: Trace | None = None
    turns: list[Answer] | None = None
    reused: bool = False
    # For display only: no assertion or detector reads it.
    reasoning: str | None = None
    # Why the provider filtered or rejected the reply. `refusal` holds only the model's own text.
    finish_detail: str | None = None
    # The time to the first token of a streamed reply. None if the reply was not streamed.
    ttft_ms: float | None = None


def has_delivered_reply(answer: Answer) -> bool:
    """Return whether the target replied, even if a later turn or step failed."""
    return answer.target_status == "ok" or bool(answer.turns) or answer.finish == "tool_calls"


def list_replies(answer: Answer) -> list[Answer]:
    """Return the reply to each turn. After an interrupted tool loop, `answer` is the last."""
    if not answer.turns:
        return [answer]
    is_interrupted = answer.error and answer.finish == "tool_calls"
    return [*answer.turns, answer] if is_interrupted else answer.turns


def get_step_texts(reply: Answer) -> dict[int, str]:
    """Return the text that accompanied the tool calls of each step of a tool loop, by step."""
    return {
        step: text
        for span in (reply.trace and reply.trace.spans) or ()
        if isinstance(text := span.attributes.get("assistant_text"), str)
        and isinstance(step := span.attributes.get("step"), int)
    }


def get_reply_text(reply: Answer) -> str:
    """Return the output of `reply`, or its refusal if the output is blank."""
    output = reply.output or ""
    return reply.refusal if reply.refusal and is_blank(output) else output
