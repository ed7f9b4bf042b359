"""Reads a provider's stream into the JSON of an unstreamed reply."""

import json
from contextlib import suppress
from time import perf_counter
from typing import Any

import aiohttp

from engine.core.exceptions import CallError
from engine.providers.base import MALFORMED_REPLY_ERRORS, JsonDict, Vendor, parse_reply_json
from engine.runtime.http import read_bounded_body
from engine.runtime.streams import (
    MAX_STREAM_BYTES,
    STREAM_FORMATS,
    build_incomplete_stream_error,
    read_events,
)


class _ReportedError(Exception):
    """An event reported `error`, which ends the stream."""

    def __init__(self, error: Any) -> None:
        self.error = error


class StreamReader:
    """Reads the response to one streamed request."""

    def __init__(self, vendor: Vendor) -> None:
        self._accumulator = vendor.create_accumulator()
        self._decoder = vendor.create_event_decoder()
        self._start_time = 0.0
        self.ttft_ms: float | None = None

    async def read_body(self, response: aiohttp.ClientResponse, start_time: float) -> bytes:
        """Return the body that an unstreamed request would get. Raise CallError if it breaks off.

        After an error event, the body has only that error.
        """
        stream_format = STREAM_FORMATS.get(response.content_type)
        is_binary = self._decoder is not None and response.content_type != "application/json"
        if response.status != 200 or not (stream_format or is_binary):
            return await read_bounded_body(response)
        accumulator, has_done_event, self._start_time = self._accumulator, False, start_time
        try:
            if stream_format:
                has_done_event = await read_events(
                    response, self._handle_text, stream_format, MAX_STREAM_BYTES
                )
            else:
                await self._read_binary_events(response)
            if not (accumulator.is_complete or (has_done_event and accumulator.ends_with_done)):
                raise build_incomplete_stream_error()
            # The round trip through JSON also joins a surrogate pair that two events split.
            body = json.dumps(accumulator.build_reply())
        except _ReportedError as reported:
            body = json.dumps({"error": reported.error})
        except MALFORMED_REPLY_ERRORS as error:
            message = "The stream has an event that is not in the provider's format."
            raise CallError("invalid_response", message, detail=type(error).__name__) from None
        return body.encode()

    def build_partial_reply(self) -> JsonDict | None:
        """Return the reply so far, which has the usage that a failed stream reported."""
        with suppress(*MALFORMED_REPLY_ERRORS):
            return self._accumulator.build_reply()
        return None

    async def _read_binary_events(self, response: aiohttp.ClientResponse) -> None:
        assert self._decoder is not None
        size = 0
        async for chunk in response.content.iter_any():
            if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                message = f"The stream is over the limit of {MAX_STREAM_BYTES // 10**6} MB."
                raise CallError("too_large", message, retry=False)
            for event in self._decoder.decode_chunk(chunk):
                self._add_event(event)

    def _handle_text(self, name: str, data: str) -> None:
        event: Any = parse_reply_json(data)
        is_object = isinstance(event, dict)
        if name == "error":
            error = self._accumulator.get_error(event) if is_object else None
            raise _ReportedError(error or event or data or name)
        if is_object:
            self._add_event(event)
        elif data and name != "ping":
            raise ValueError("The event is not a JSON object.")

    def _add_event(self, event: JsonDict) -> None:
        accumulator = self._accumulator
        if error := accumulator.get_error(event):
            raise _ReportedError(error)
        accumulator.add_event(event)
        if self.ttft_ms is None and accumulator.has_token:
            self.ttft_ms = (perf_counter() - self._start_time) * 1000
