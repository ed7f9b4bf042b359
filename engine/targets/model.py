"""A target that sends a prompt to a model."""

from collections.abc import Iterator
from dataclasses import replace
from operator import is_none, not_
from typing import Any, cast

from pydantic import Field, ValidationInfo, field_validator

from engine.context import EvaluationSession
from engine.core.answers import Answer, Span, Trace
from engine.core.cases import CaseData, ToolResults, get_history_text
from engine.core.exceptions import (
    InvalidInputError,
    InvalidValueError,
    Problem,
    StopRunError,
    UnavailableError,
)
from engine.core.images import render_content
from engine.core.spec import JsonObject, Name, Text
from engine.core.template import render_template
from engine.core.text import find_closest, format_quoted, suggest_closest, to_text
from engine.providers.base import ChatMessage, ChatReply, ChatRequest
from engine.runtime.retries import MODEL_RETRIES, MODEL_TIMEOUT_SECONDS, RetryPolicy
from engine.targets.base import Target, TargetRequest
from engine.targets.tool_loop import iter_step_messages, run_tool_loop
lazy from engine.core.json_schemas import build_validator

DEFAULT_MAX_STEPS = 8


class ModelTarget(Target):
    """A prompt sent to a model."""

    is_stateful = False

    model: Name = Field(description="The model as provider/model, such as openai/gpt-6-luna.")
    prompt: Text = Field("{{input}}", min_length=1, description="The template of the user message.")
    system: Text | None = Field(None, description="The template of the system message.")
    params: JsonObject = Field(
        {}, description="Request parameters for the provider, such as max_tokens."
    )
    tools: list[JsonObject] = Field(
        [], description="Tool definitions offered to the model. Evalworks executes no tool."
    )
    tool_results: ToolResults | None = Field(
        None,
        exclude_if=is_none,
        description="The result of each tool, by name. The model then runs to its final answer.",
    )
    max_steps: int = Field(
        DEFAULT_MAX_STEPS,
        ge=1,
        le=100,
        exclude_if=lambda value: value == DEFAULT_MAX_STEPS,
        description="With tool_results, the maximum number of model calls for one reply.",
    )
    output_schema: JsonObject | None = Field(
        None,
        exclude_if=is_none,
        description="A JSON Schema for the provider's structured output.",
    )
    stream: bool = Field(
        False, exclude_if=not_, description="Stream replies, to measure the time to first token."
    )

    @field_validator("tool_results")
    @classmethod
    def _validate_tool_results(
        cls, tool_results: ToolResults | None, info: ValidationInfo
    ) -> ToolResults | None:
        # `info.data` lacks a field that is invalid, which has its own error.
        if tool_results and info.data.keys() >= {"tools", "params"}:
            _check_tool_names(tool_results, info.data["tools"], info.data["params"])
        return tool_results

    @field_validator("output_schema")
    @classmethod
    def _validate_output_schema(
        cls, schema: dict[str, Any] | None, info: ValidationInfo
    ) -> dict[str, Any] | None:
        if schema is None:
            return None
        if "response_format" in info.data.get("params", ()):
            raise InvalidValueError(
                "Set only one of output_schema and params.response_format.",
                code="conflicting_fields",
            )
        build_validator(to_text(schema), True)
        return schema

    def get_label(self) -> str:
        return self.model

    def get_templates(self) -> list[Any]:
        return [self.prompt, self.system]

    async def prepare_session(self, session: EvaluationSession) -> None:
        try:
            client = session.get_model_client(self.model)
        except UnavailableError as error:
            raise InvalidInputError([Problem.from_error(error, ("target", "model"))]) from None
        client.check_params(self.params, ("target", "params"), self.tools, self.output_schema)

    def find_case_problems(self, case: CaseData) -> Iterator[Problem]:
        if case.tool_results:
            try:
                _check_tool_names(case.tool_results, self.tools, self.params)
            except InvalidValueError as error:
                yield Problem.from_error(error, ("tool_results",))

    def resolve_tool_results(self, case: CaseData) -> ToolResults | None:
        """Return the result of each tool for `case`, or None if tool calls end the reply."""
        if case.tool_results is None:
            return self.tool_results
        return (self.tool_results or {}) | case.tool_results

    def compute_digest(self, case: CaseData, sample: int, session: EvaluationSession) -> str | None:
        # A conversation's replies are not known yet, so use NUL, which no case can contain.
        placeholder_replies = [Answer("\0")] * (len(case.turns) - 1) if case.turns else ()
        request = self.build_chat_request(TargetRequest(case, placeholder_replies))
        if case.turns:
            request = replace(request, messages=[*request.messages, _build_user_message("\0")])
        if (tool_results := self.resolve_tool_results(case)) is not None:
            loop_settings = "\0" + to_text([sorted(tool_results.items()), self.max_steps])
            request.messages.append({"role": "tool", "content": loop_settings})
        try:
            return session.get_model_client(self.model).compute_cache_key(request, sample)
        except UnavailableError:
            return None

    def get_retry_policy(self, session: EvaluationSession) -> RetryPolicy:
        return session.get_retry_policy(retries=MODEL_RETRIES, timeout=MODEL_TIMEOUT_SECONDS)

    def build_chat_request(self, request: TargetRequest) -> ChatRequest:
        case, variables = request.case, request.get_variables()
        messages: list[ChatMessage] = []
        if self.system:
            messages.append({"role": "system", "content": render_template(self.system, variables)})
        if case.messages:
            messages += cast(list[ChatMessage], case.messages[:-1])
        # Earlier turns appear as they were sent, rendered into the prompt.
        for turn, reply in enumerate(request.replies):
            self._append_user_turn(messages, case.get_variables(turn))
            messages += iter_step_messages(reply)
            if text := get_history_text(reply):
                messages.append({"role": "assistant", "content": text})
        if request.replies:
            self._append_user_turn(messages, variables)
        else:
            messages.append({"role": "user", "content": render_content(self.prompt, variables)})
        return ChatRequest(
            messages, self.params, self.tools, stream=self.stream, output_schema=self.output_schema
        )

    def _append_user_turn(self, messages: list[ChatMessage], variables: dict[str, Any]) -> None:
        message = _build_user_message(render_content(self.prompt, variables))
        # The reply between them had no text, and some servers require alternating roles.
        if messages and messages[-1]["role"] == "user":
            message = _merge_user_messages(messages.pop(), message)
        messages.append(message)

    async def fetch_reply(
        self, request: TargetRequest, session: EvaluationSession, timeout: float | None
    ) -> Answer:
        try:
            client = session.get_model_client(self.model)
        except UnavailableError as error:
            # A worker or a resumed run may not have the API key that the run started with.
            raise StopRunError(error.error["type"], str(error)) from None
        chat_request = self.build_chat_request(request)
        if (tool_results := self.resolve_tool_results(request.case)) is None:
            return _to_answer(await client.send_chat(chat_request, timeout=timeout))

        async def send_step(step_request: ChatRequest) -> tuple[ChatReply, Answer]:
            reply = await client.send_chat(step_request, timeout=timeout)
            return reply, session.split_reasoning(_to_answer(reply))

        return await run_tool_loop(
            chat_request,
            send_step,
            request.steps,
            tool_results=tool_results,
            max_steps=self.max_steps,
        )


def _to_answer(reply: ChatReply) -> Answer:
    calls, spans = list(reply.tool_calls), []
    for call, is_error in reply.hosted_calls:
        # A span states an outcome, so a call without one is recorded only as requested.
        if is_error is None:
            calls.append(call)
        else:
            attributes = {"tool_args": call.arguments}
            spans.append(Span(call.name, None, attributes, "error" if is_error else "ok"))
    return Answer(
        reply.text,
        latency_ms=reply.latency_ms,
        usage=reply.usage,
        finish=reply.finish,
        refusal=reply.refusal,
        tool_calls=calls or None,
        trace=Trace(spans=spans) if spans else None,
        reasoning=reply.reasoning,
        finish_detail=reply.finish_detail,
        ttft_ms=reply.ttft_ms,
    )


def _build_user_message(content: Any) -> ChatMessage:
    return {"role": "user", "content": content}


def _merge_user_messages(first: ChatMessage, second: ChatMessage) -> ChatMessage:
    contents = first["content"], second["content"]
    if all(isinstance(content, str) for content in contents):
        return {"role": "user", "content": f"{contents[0]}\n\n{contents[1]}"}
    parts = [
        [{"type": "text", "text": content}] if isinstance(content, str) else content
        for content in contents
    ]
    return {"role": "user", "content": parts[0] + parts[1]}


def _check_tool_names(tool_results: ToolResults, tools: list[Any], params: dict[str, Any]) -> None:
    """Raise InvalidValueError if `tool_results` names a tool that the model is not offered."""
    offered = list(_iter_tool_names([tools, params.get("tools")]))
    for name in tool_results:
        if name not in offered:
            raise InvalidValueError(
                f"{format_quoted(name)} is not one of the target's tools."
                f"{suggest_closest(name, offered)}",
                code="unknown_tool",
                tool=name,
                suggestion=find_closest(name, offered),
            )


def _iter_tool_names(value: Any) -> Iterator[str]:
    """Yield the names in tool definitions, which each vendor nests differently."""
    if isinstance(value, list):
        for item in value:
            yield from _iter_tool_names(item)
    elif isinstance(value, dict):
        if isinstance(name := value.get("name"), str):
            yield name
        else:
            yield from _iter_tool_names(list(value.values()))
