"""A bounded reader of server-sent events and NDJSON, shared by HTTP targets and providers."""

import asyncio
import codecs
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import orjson
lazy import aiohttp

from engine.core.exceptions import CallError

type StreamFormat = Literal["sse", "ndjson"]
# Takes the SSE `event` field ("" if there is none) and the data. It may raise to stop reading.
type EventHandler = Callable[[str, str], None]

# Large enough for 128,000 tokens, each in its own Chat Completions chunk.
MAX_STREAM_BYTES = 50_000_000
STREAM_FORMATS: dict[str, StreamFormat] = {
    "text/event-stream": "sse",
    "application/x-ndjson": "ndjson",
    "application/ndjson": "ndjson",
    "application/jsonl": "ndjson",
    "application/x-jsonl": "ndjson",
    "application/jsonlines": "ndjson",
    "application/x-jsonlines": "ndjson",
    "application/json-lines": "ndjson",
    "application/stream+json": "ndjson",
}

_DONE = "[DONE]"
_EOF_TIMEOUT_SECONDS = 0.05


def build_incomplete_stream_error() -> CallError:
    return CallError("connection_failed", "The stream ended before its final event.")


def get_codec_name(charset: str | None) -> str:
    """Return the codec of `charset`, by default UTF-8. Raise CallError if there is none."""
    try:
        name = codecs.lookup(charset or "utf-8").name
        # This rejects codecs that are not charsets, such as zlib.
        b"a".decode(name, "replace")
    except LookupError, ValueError:
        message = "The Content-Type of the reply names an unknown charset."
        raise CallError("invalid_response", message, detail=charset or "", retry=False) from None
    return "utf-8-sig" if name == "utf-8" else name


class EventParser:
    """Splits bytes into events, wherever the chunk boundaries are.

    `data: [DONE]` ends the stream: it sets `is_done` and is not passed to `handle_event`.
    """

    def __init__(
        self, stream_format: StreamFormat, handle_event: EventHandler, charset: str | None = None
    ) -> None:
        self.is_done = False
        self._is_sse, self._handle_event = stream_format == "sse", handle_event
        self._decoder = codecs.getincrementaldecoder(get_codec_name(charset))("replace")
        self._partial_line: list[str] = []
        self._ends_with_cr = False
        self._name = ""
        self._data: list[str] = []

    def _decode_chunk(self, chunk: bytes, is_final: bool = False) -> str:
        try:
            return self._decoder.decode(chunk, is_final)
        except UnicodeError:  # UTF-16 or UTF-32 with no BOM
            message = "The stream is not in the charset of its Content-Type."
            raise CallError("invalid_response", message, retry=False) from None

    def feed(self, chunk: bytes) -> None:
        text = self._decode_chunk(chunk)
        if self._is_sse and text and (self._ends_with_cr or "\r" in text):
            start = self._ends_with_cr and text[0] == "\n"
            self._ends_with_cr = text[-1] == "\r"
            text = text[start:].replace("\r\n", "\n").replace("\r", "\n")
        # Not splitlines(): U+2028 and form feeds are data.
        *lines, rest = text.split("\n")
        if lines and self._partial_line:
            lines[0] = "".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if rest:
            self._partial_line.append(rest)
        self._parse_lines(lines)

    def close(self) -> None:
        """Handle the end of the body. Raise CallError if it ends inside an event."""
        rest = "".join(self._partial_line) + self._decode_chunk(b"", is_final=True)
        if self.is_done:
            return
        if not self._is_sse:
            self._data = [rest] if rest.strip() else []
        elif rest and ":" not in rest:
            raise build_incomplete_stream_error()
        elif rest:
            self._parse_lines([rest])
        # Many servers omit the last terminator, so data that is evidently whole is accepted.
        if (self._data or self._name) and not _is_self_delimiting("\n".join(self._data)):
            raise build_incomplete_stream_error()
        self._parse_lines([""] if self._is_sse else self._data)

    def _parse_lines(self, lines: list[str]) -> None:
        if self.is_done:
            return
        handle_event, data = self._handle_event, self._data
        if not self._is_sse:
            for line in lines:
                if (line := line.strip(" \t\r")) == _DONE:
                    self.is_done = True
                    return
                if line:
                    handle_event("", line)
            return
        for line in lines:
            if line.startswith("data: "):
                data.append(line[6:])
            elif line:
                field, _, value = line.partition(":")
                if field == "data":
                    data.append(value)
                elif field == "event":
                    self._name = value.strip()
            # Unlike a browser, this reports a named event with no data, such as LangServe's `end`.
            elif data or self._name:
                name, text = self._name, "\n".join(data)
                self._name = ""
                data.clear()
                if text == _DONE:
                    self.is_done = True
                    return
                handle_event(name, text)


def _is_self_delimiting(data: str) -> bool:
    try:
        return data == _DONE or isinstance(orjson.loads(data), dict | list | str)
    except orjson.JSONDecodeError:
        return False


async def read_events(
    response: aiohttp.ClientResponse,
    handle_event: EventHandler,
    stream_format: StreamFormat = "sse",
    limit: int = MAX_STREAM_BYTES,
    raw_chunks: list[bytes] | None = None,
) -> bool:
    """Call `handle_event` as each event arrives. Return whether the stream ended with [DONE].

    Raise CallError if the decompressed body exceeds `limit` bytes or ends inside an event. The
    caller sets the timeout, and handles aiohttp's errors. `raw_chunks` receives the body.
    """
    parser = EventParser(stream_format, handle_event, response.charset)
    stream, size = response.content, 0
    while not (parser.is_done or stream.at_eof()):
        chunk = await stream.readany()
        if (size := size + len(chunk)) > limit:
            message = f"The stream is over the limit of {limit // 10**6} MB."
            raise CallError("too_large", message, retry=False)
        if raw_chunks is not None:
            raw_chunks.append(chunk)
        parser.feed(chunk)
    parser.close()
    if not stream.is_eof():
        # A connection is reused only after the end of the body, which usually follows at once.
        with suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_EOF_TIMEOUT_SECONDS):
                await stream.readany()
    return parser.is_done
