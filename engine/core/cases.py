"""The data of a test case. `engine.plan.Case` adds the assertion types."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from operator import is_none
from typing import Annotated, Any, Self

import orjson
from pydantic import BeforeValidator, Field, model_validator

from engine.core.answers import Answer, Context, Message, Trace, to_passages
from engine.core.exceptions import InvalidValueError
from engine.core.images import (
    Content,
    DataUrl,
    insert_data_urls,
    list_images,
    replace_markers,
    to_content,
    to_marked_text,
)
from engine.core.spec import (
    Amount,
    Json,
    Name,
    Spec,
    Text,
    TextOrJson,
    Threshold,
    UnquotedScalar,
    to_storable,
)
from engine.core.text import is_blank

_INTEGRAL_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0")
_SEPARATORS = re.compile(r"[\s_-]+")

# The fields of a case that belong to its recorded answer.
RECORDED_FIELDS = ("output", "output_context", "latency_ms", "cost_usd", "trace")

# The value that each tool returns, by tool name.
ToolResults = dict[Name, Json]


@lru_cache(maxsize=4096)
def normalize_key(key: str) -> str:
    """Normalize letter case and separators, so that `User tier` equals `user_tier`."""
    text = unicodedata.normalize("NFKC", key).strip().strip("\ufeff\u200b").strip()
    return _SEPARATORS.sub("_", unicodedata.normalize("NFKC", text.casefold()))


def get_values(metadata: Mapping[str, Any], key: str) -> list[Any]:
    """Return the value of each spelling of `key`. A stored case can have more than one."""
    normalized_key = normalize_key(key)
    return [value for name, value in metadata.items() if normalize_key(name) == normalized_key]


def normalize_value(value: Any) -> str:
    """Return the comparison form of `value`. A CSV cell has no type, so `2` matches `"2"`."""
    if isinstance(value, str):
        if value.endswith(".0") and (match := _INTEGRAL_FLOAT.fullmatch(value)):
            return match[1]
        return value.lower() if len(value) <= 5 and value.lower() in ("true", "false") else value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is int:
        return str(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def keep_literal_values(metadata: Any) -> Any:
    """Keep an unquoted `1.10` as text: as a number it would match `1.1`, not `1.10`."""
    if not isinstance(metadata, dict):
        return metadata
    return {
        key: list(map(_keep_literal_value, value))
        if isinstance(value, list)
        else _keep_literal_value(value)
        for key, value in metadata.items()
    }


def _keep_literal_value(value: Any) -> Any:
    if (
        isinstance(value, UnquotedScalar)
        and "e" not in value
        and normalize_value(value.to_typed_value()) != normalize_value(value)
    ):
        return str(value)
    return value


Metadata = Annotated[
    dict[str, Any], BeforeValidator(lambda value: to_storable(keep_literal_values(value)))
]


def is_metadata_match(
    metadata: Mapping[str, Any], criteria: Mapping[str, Any], in_lists: bool = True
) -> bool:
    """Return whether `metadata` meets `criteria`. With `in_lists`, any list item may match."""
    for key, expected in criteria.items():
        values = get_values(metadata, key)
        if not any(_has_value(value, expected) for value in values):
            return False
        if not (in_lists or isinstance(expected, list)) and list in map(type, values):
            return False
    return True


def _has_value(value: Any, expected: Any) -> bool:
    if isinstance(value, list) and not isinstance(expected, list):
        return normalize_value(expected) in map(normalize_value, value)
    return normalize_value(value) == normalize_value(expected)


def get_history_text(reply: Answer) -> str | None:
    """Return the text of `reply` for later turns, or None: providers reject a blank message."""
    texts = (reply.output, reply.refusal, reply.finish_detail)
    return next((text for text in texts if text and not is_blank(text)), None)


class TurnData(Spec):
    user: Content = Field(description="The user's message in this turn.")


class CaseData(Spec):
    # `Case` redeclares `turns`, `assertions` and `trace`. They are listed here too, because the
    # field order is the key order of stored cases.
    id: Name = Field(description="The case ID, unique in the suite. Runs are compared by case ID.")
    input: TextOrJson = Field(
        None, description="The input sent to the target. Templates read it as {{input}}."
    )
    vars: dict[Text, TextOrJson] | None = Field(
        None, description="Template variables. Templates read each as {{name}}."
    )
    messages: list[Message] | None = Field(
        None, min_length=1, description="A fixed chat history that ends with a user message."
    )
    turns: Sequence[TurnData] | None = None
    expected: TextOrJson = Field(
        None, description="The reference answer. Templates read it as {{expected}}."
    )
    context: Context | None = Field(
        None, description="The passages that the answer should be grounded in."
    )
    metadata: Metadata | None = Field(
        None, description="Keys and values for `when`, policy groups and filters."
    )
    tool_results: ToolResults | None = Field(
        None,
        exclude_if=is_none,
        description="Tool results for this case. Each overrides the target's result for its tool.",
    )
    assertions: Sequence[Spec] | None = None
    minimum_score: Threshold | None = Field(
        None, description="Overrides the suite's minimum_score for this case."
    )
    output: TextOrJson = Field(None, description="A recorded answer, for a suite with no target.")
    output_context: Context | None = Field(
        None, description="The passages retrieved for the recorded answer. They override `context`."
    )
    trace: Trace | None = None
    latency_ms: Amount | None = Field(
        None, description="The latency of the recorded answer, in milliseconds."
    )
    cost_usd: Amount | None = Field(
        None, description="The cost of the recorded answer, in US dollars."
    )

    @model_validator(mode="after")
    def _validate_input_fields(self) -> Self:
        if (self.input is not None) + bool(self.messages) + bool(self.turns) > 1:
            raise InvalidValueError(
                "Set only one of input, messages and turns.", code="conflicting_fields"
            )
        if self.messages and self.messages[-1]["role"] != "user":
            raise InvalidValueError(
                "The last item of messages must have role: user.", code="last_message_not_user"
            )
        return self

    def get_variables(self, turn: int = -1) -> dict[str, Any]:
        """Return the `{{name}}` values. In a conversation, `input` is the user text of `turn`."""
        values = {name: value for name, value in (self.vars or {}).items() if value is not None}
        if self.turns:
            values["input"] = self.turns[turn].user
        elif self.messages:
            values["input"] = self.messages[-1]["content"]
        elif self.input is not None:
            values["input"] = self.input
        if self.expected is not None:
            values["expected"] = self.expected
        if self.context is not None:
            values["context"] = "\n\n".join(passage.text for passage in to_passages(self.context))
        return values

    def get_question(self) -> str:
        """Return the input as one string, with `[image]` for each image."""
        return replace_markers(self._get_marked_question())

    def _get_marked_question(self) -> str:
        if self.turns:
            return to_marked_text(self.turns[0].user)
        if self.messages:
            return to_marked_text(self.messages[-1]["content"])
        if self.input is not None:
            return to_marked_text(self.input)
        values = self.vars or {}
        if len(values) == 1:
            return to_marked_text(*values.values())
        return "\n".join(f"{name}: {to_marked_text(value)}" for name, value in values.items())

    def list_images(self) -> list[str]:
        """Return the reference of each image in the input, variables, messages and turns."""
        if type(self.input) is str and not self.vars:
            return []
        values = [self.input, *(self.vars or {}).values()]
        values += [message["content"] for message in self.messages or ()]
        values += [turn.user for turn in self.turns or ()]
        return [image for value in values if type(value) is not str for image in list_images(value)]

    def insert_data_urls(self, data_urls: Mapping[str, DataUrl]) -> Self:
        """Return a copy in which each image reference is replaced with its data URL."""
        fields = {
            "input": insert_data_urls(self.input, data_urls),
            "vars": self.vars
            and {name: insert_data_urls(value, data_urls) for name, value in self.vars.items()},
            "messages": insert_data_urls(self.messages, data_urls),
            "turns": self.turns
            and [
                turn.model_copy(update={"user": insert_data_urls(turn.user, data_urls)})
                for turn in self.turns
            ],
        }
        return self.model_copy(update=fields)

    def build_transcript(self, replies: Sequence[Answer]) -> list[Message]:
        """Return the messages up to and including the user message that follows `replies`."""
        if not self.turns:
            return self.messages or [
                {"role": "user", "content": to_content(self._get_marked_question())}
            ]
        messages: list[Message] = []
        for turn, reply in zip(self.turns, replies, strict=False):
            messages.append({"role": "user", "content": turn.user})
            if content := get_history_text(reply):
                messages.append({"role": "assistant", "content": content})
        return [*messages, {"role": "user", "content": self.turns[len(replies)].user}]

    def compute_digest(self) -> str:
        """Hash the inputs and the expected answer. Runs compare only equal digests."""
        turns = [turn.user for turn in self.turns or ()]
        content = [self.input, self.vars or None, self.messages, turns, self.context, self.expected]
        if self.tool_results is not None:
            content.append(self.tool_results)
        encoded = orjson.dumps(content, option=orjson.OPT_SORT_KEYS)
        return hashlib.blake2b(encoded, digest_size=8).hexdigest()

    def to_function_argument(self) -> dict[str, Any]:
        """Return the case as the dict that the user's Python functions receive."""
        excluded = {"assertions": True, "turns": {"__all__": {"assertions"}}}
        fields = self.model_dump(mode="json", exclude=excluded)  # type: ignore[arg-type]
        return fields | {"vars": self.vars or {}, "metadata": self.metadata or {}}

    def to_json(self) -> str:
        return self.model_dump_json(exclude_none=True)
