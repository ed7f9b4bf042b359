import random
from itertools import pairwise

import pytest

from engine.core.exceptions import CallError
from engine.runtime.streams import EventParser


def parse_chunks(chunks, stream_format="sse", charset=None):
    events = []
    parser = EventParser(stream_format, lambda *event: events.append(event), charset)
    for chunk in chunks:
        parser.feed(chunk)
    parser.close()
    return events, parser.is_done


def split_randomly(body, rng):
    offsets = sorted(rng.choices(range(len(body)), k=rng.choice([0, 3, len(body)])))
    return [body[start:end] for start, end in pairwise([0, *offsets, len(body)])]


def test_sse_events_do_not_depend_on_chunk_boundaries_line_endings_or_charset():
    rng = random.Random(0)
    for _ in range(200):
        events = [
            (
                rng.choice(["", "token"]),
                "".join(rng.choices("a :\n\u2028\x0cé😀", k=rng.randrange(6))),
            )
            for _ in range(4)
        ]
        lines = []
        for name, data in events:
            lines += [": comment", "", "id: 1", *([f"event: {name}"] if name else [])]
            lines += [*(f"data: {line}" for line in data.split("\n")), ""]
        newline, charset = rng.choice(["\n", "\r\n", "\r"]), rng.choice(["utf-8-sig", "utf-16"])
        body = "".join(line + newline for line in lines).encode(charset)

        chunks = split_randomly(body, rng)

        assert parse_chunks(chunks, charset=charset.removesuffix("-sig")) == (events, False)


def test_ndjson_events_do_not_depend_on_chunk_boundaries():
    rng, lines = random.Random(0), ['{"a": "é\u2028"}', '"😀"', '{"done": true}']
    for newline in ["\n", "\r\n", "\n\n"] * 10:
        chunks = split_randomly(newline.join(lines).encode(), rng)

        assert parse_chunks(chunks, "ndjson") == ([("", line) for line in lines], False)


@pytest.mark.parametrize("ending", [b"", b"\n", b"\n\ndata: ignored\n\ndata: {"])
def test_done_ends_the_stream(ending):
    body = b"data:a\n\nevent: end\n\ndata: [DONE]" + ending

    assert parse_chunks([body]) == ([("", "a"), ("end", "")], True)


@pytest.mark.parametrize(
    ("stream_format", "ending"),
    [
        *(("sse", ending) for ending in (b'data: {"a": ', b"data: 12", b"dat", b"event: x\n")),
        ("ndjson", b'{"a": "\xc3'),
    ],
)
def test_body_that_ends_inside_an_event_is_an_error(stream_format, ending):
    with pytest.raises(CallError) as raised:
        parse_chunks([ending], stream_format)

    assert raised.value.error["type"] == "connection_failed"


@pytest.mark.parametrize("charset", ["unknown", "zlib", "utf-16"])
def test_unknown_or_wrong_charset_is_an_error(charset):
    with pytest.raises(CallError) as raised:
        parse_chunks([b"data: ab"], charset=charset)

    assert raised.value.error["type"] == "invalid_response"
