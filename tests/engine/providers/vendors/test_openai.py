import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import (
    CompletionCreateParamsNonStreaming,
    CompletionCreateParamsStreaming,
)
from pydantic import TypeAdapter

from engine.core.answers import ToolCall
from engine.core.usage import Usage
from engine.providers.base import ChatRequest
from engine.providers.vendors.openai import build_response_format
from tests.support.provider_server import (
    CITY,
    CONVERSATION,
    FORCE_TOOL,
    FUNCTION,
    TOOL,
    build_completion,
    build_error_body,
    validate_with_sdk,
)
from tests.support.provider_streams import IMAGE_MESSAGE, add_stream, build_tool_conversation


def build_sdk_reply(*args, **fields):
    reply = ChatCompletion.model_validate(build_completion(*args, **fields))
    return reply.model_dump(mode="json")


def build_tool_calls(arguments):
    function = {"name": "weather", "arguments": arguments}
    return [{"id": "call_1", "type": "function", "function": function}]


async def test_request_matches_sdk_type(server):
    params = {"max_tokens": 50, "tool_choice": FORCE_TOOL, "stream": True, "model": "other"}
    await server.add_reply(build_sdk_reply()).request_reply(
        CONVERSATION, params=params, tools=[TOOL, FUNCTION], schema=CITY
    )

    body = server.last_request.body
    assert validate_with_sdk(TypeAdapter(CompletionCreateParamsNonStreaming), body) == body
    assert (body["model"], body["messages"], body["tools"]) == ("small", CONVERSATION, [TOOL, TOOL])
    assert body["response_format"]["json_schema"]["schema"] == CITY
    assert "temperature" not in body


async def test_reply_parses_text_and_all_token_counts(server):
    details = {
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 3},
    }
    reply = await server.add_reply(build_sdk_reply("Sunny", usage=details)).request_reply()

    assert (reply.text, reply.finish, reply.refusal) == ("Sunny", "stop", None)
    assert reply.usage == Usage(10, 5, 4, 3)


@pytest.mark.parametrize(("kind", "total"), [("xai", 45), ("xai", None), ("openai", 45)])
async def test_separate_reasoning_tokens_are_added_to_output(server, kind, total):
    usage = {"completion_tokens_details": {"reasoning_tokens": 30}, "total_tokens": total}
    reply = await server.add_reply(build_completion(usage=usage)).request_reply(
        provider={"kind": kind}
    )

    assert reply.usage == Usage(10, 35, None, 30)


@pytest.mark.parametrize(
    ("raw_arguments", "expected_arguments"),
    [
        ('{"city": "Oslo"}', {"city": "Oslo"}),
        ("", {}),
        ('{"city": "Os', '{"city": "Os'),
        ('{"n": NaN}', '{"n": NaN}'),
        ('{"a\\u0000": "\\ud800"}', {"a␀": "\ufffd"}),
        pytest.param("[" * 5000, "[" * 5000, id="deep"),
    ],
)
async def test_tool_calls_without_text_are_parsed(server, raw_arguments, expected_arguments):
    reply = await server.add_reply(
        build_sdk_reply(None, "tool_calls", tool_calls=build_tool_calls(raw_arguments))
    ).request_reply()

    assert (reply.text, reply.finish) == (
        "",
        "malformed" if expected_arguments == raw_arguments else "tool_calls",
    )
    assert reply.tool_calls == [ToolCall("weather", expected_arguments, "call_1")]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (build_sdk_reply(""), ("", "stop", None)),
        (build_sdk_reply("It is", "length"), ("It is", "length", None)),
        (build_sdk_reply(None, refusal="I cannot."), ("", "refused", "I cannot.")),
        (build_sdk_reply(None, "content_filter"), ("", "refused", None)),
        (
            build_completion(
                [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]
            ),
            ("Yes", "stop", None),
        ),
    ],
)
async def test_empty_truncated_and_refused_answers_are_replies(server, body, expected):
    reply = await server.add_reply(body).request_reply()

    assert (reply.text, reply.finish, reply.refusal) == expected


async def test_a_prompt_that_azure_filters_is_a_refusal(server):
    server.add_reply(build_error_body("Its own words", code="content_filter"), 400)

    reply = await server.request_reply(provider={"kind": "azure"})

    assert (reply.finish, reply.usage) == ("refused", Usage())
    assert reply.refusal is None and "content_filter" in reply.finish_detail


@pytest.mark.parametrize("reason", ["error", "abort"])
async def test_an_unknown_finish_is_an_error_that_keeps_its_usage(server, reason):
    failure = await server.add_reply(build_completion("Looks fine", reason)).expect_error()

    assert (failure.error["type"], failure.usage) == ("invalid_response", Usage(10, 5))


def build_chunk(delta=None, finish=None, **fields):
    choices = [] if delta is None else [{"index": 0, "delta": delta, "finish_reason": finish}]
    chunk = {"id": "reply", "object": "chat.completion.chunk", "created": 0, "model": "small"}
    return ChatCompletionChunk.model_validate(chunk | {"choices": choices, **fields}).to_dict()


def build_call_chunk(index, arguments, call_id=None, **fields):
    function = {"arguments": arguments, **({"name": "weather"} if call_id else {})}
    call = {"index": index, "id": call_id, "function": function, **fields}
    return build_chunk({"tool_calls": [call]})


async def test_stream_has_the_same_reply_as_an_unstreamed_request(server):
    usage = build_completion()["usage"]
    add_stream(
        server,
        build_chunk({"role": "assistant", "content": "", "reasoning_content": "Look it up."}),
        *(build_chunk({"content": text}) for text in ("One ", "moment \ud83d", "\ude00")),
        build_call_chunk(0, '{"city"', "call_1"),
        build_call_chunk(1, '{"city": "Rome"}', "call_2"),
        build_call_chunk(0, ': "Oslo"}'),
        build_chunk({}, "tool_calls"),
        build_chunk(usage=usage),
        "[DONE]",
    )

    reply = await server.request_reply(stream=True)

    body = server.last_request.body
    assert validate_with_sdk(TypeAdapter(CompletionCreateParamsStreaming), body) == body
    assert body["stream_options"] == {"include_usage": True}
    assert (reply.text, reply.reasoning) == ("One moment \U0001f600", "Look it up.")
    assert (reply.finish, reply.usage) == ("tool_calls", Usage(10, 5))
    assert reply.tool_calls == [
        ToolCall("weather", {"city": "Oslo"}, "call_1"),
        ToolCall("weather", {"city": "Rome"}, "call_2"),
    ]


async def test_streamed_signatures_are_sent_back_with_their_calls(server):
    signature = {"google": {"thought_signature": "abc"}}
    detail = {"type": "reasoning.text", "index": 0}
    add_stream(
        server,
        build_chunk({"reasoning_details": [detail | {"text": "Look "}]}),
        build_chunk({"reasoning_details": [detail | {"text": "up.", "signature": "xyz"}]}),
        build_call_chunk(0, "{}", "call_1", extra_content=signature),
        build_call_chunk(0, "{}", "call_2"),
        build_chunk({}, "stop"),
    )

    reply = await server.request_reply(stream=True, params={"stream_options": None})
    await server.request_reply(build_tool_conversation(reply), stream=True)

    message = server.last_request.body["messages"][1]
    assert "stream_options" not in server.requests[0].body
    assert message["reasoning_details"] == [detail | {"text": "Look up.", "signature": "xyz"}]
    assert [call.get("extra_content") for call in message["tool_calls"]] == [signature, None]


async def test_custom_calls_tool_messages_and_images_match_sdk_types(server):
    custom = {"id": "call_2", "type": "custom", "custom": {"name": "sql", "input": "SELECT 1"}}
    calls = [*build_tool_calls('{"city": "Oslo"}'), custom]
    server.add_reply(build_sdk_reply(None, "tool_calls", tool_calls=calls))

    reply = await server.request_reply()
    await server.request_reply(build_tool_conversation(reply))

    body = server.last_request.body
    assert (reply.finish, reply.tool_calls[1].arguments) == ("tool_calls", "SELECT 1")
    assert validate_with_sdk(TypeAdapter(CompletionCreateParamsNonStreaming), body) == body
    assert body["messages"] == [
        IMAGE_MESSAGE,
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "Sunny", "tool_call_id": "call_1"},
        {"role": "tool", "content": "Sunny", "tool_call_id": "call_2"},
    ]


@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (CITY, True),
        (CITY | {"properties": {"city": {"$ref": "#/$defs/a"}}, "$defs": {"a": CITY}}, True),
        ({"type": "object"}, False),
        (CITY | {"required": []}, False),
        (CITY | {"properties": {"city": {"type": "array", "items": {"type": "object"}}}}, False),
        (CITY | {"properties": {"city": {"oneOf": [CITY]}}}, False),
    ],
)
def test_output_schema_is_strict_only_if_strict_mode_accepts_it(schema, is_strict):
    response_format = build_response_format(ChatRequest([], output_schema=schema))

    assert response_format["json_schema"] == {
        "name": "reply",
        "schema": schema,
        "strict": is_strict,
    }
