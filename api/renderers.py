"""The JSON parser and renderer. Parsed values are sanitized for storage."""

import json
from collections.abc import Mapping
from typing import IO, Any

import orjson
from pydantic import BaseModel
from rest_framework.parsers import BaseParser
from rest_framework.renderers import BaseRenderer

from engine.core.exceptions import FieldPath, InvalidInputError, InvalidValueError, Problem
from engine.core.limits import MAX_DEPTH
from engine.core.spec import to_storable
from engine.core.text import sanitize_text, truncate_text

# Extra depth for the lists and objects that enclose a value of depth MAX_DEPTH.
_ENVELOPE_DEPTH = 8


class JsonParser(BaseParser):
    media_type = "application/json"

    def parse(
        self,
        stream: IO[Any],
        media_type: str | None = None,
        parser_context: Mapping[str, Any] | None = None,
    ) -> Any:
        try:
            value = json.loads(stream.read())
        except json.JSONDecodeError as error:
            raise InvalidInputError(
                f"The body is not valid JSON: {error}.", code="invalid_json"
            ) from None
        except UnicodeError:
            raise InvalidInputError(
                "The body is not valid UTF-8.", code="invalid_encoding"
            ) from None
        except RecursionError:
            raise InvalidInputError(
                f"The body is nested deeper than {MAX_DEPTH} levels.", code="too_deep"
            ) from None
        except ValueError:
            raise InvalidInputError(
                "The body contains an integer wider than 64 bits.", code="integer_overflow"
            ) from None
        try:
            return to_storable(value, -_ENVELOPE_DEPTH)
        except InvalidValueError as error:
            problem = Problem.from_error(error, _find_unstorable_path(value))
            raise InvalidInputError([problem]) from None


def _find_unstorable_path(value: Any, path: FieldPath = ()) -> FieldPath:
    """Return the path of the unstorable item in `value`, to at most _ENVELOPE_DEPTH levels."""
    if isinstance(value, dict | list) and len(path) < _ENVELOPE_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            try:
                to_storable(item, len(path) + 1 - _ENVELOPE_DEPTH)
            except ValueError:
                segment = key if isinstance(key, int) else truncate_text(sanitize_text(key))
                return _find_unstorable_path(item, (*path, segment))
    return path


class JsonRenderer(BaseRenderer):
    media_type = "application/json"
    format = "json"
    charset = None

    def render(
        self,
        data: Any,
        accepted_media_type: str | None = None,
        renderer_context: Mapping[str, Any] | None = None,
    ) -> bytes:
        return b"" if data is None else orjson.dumps(data, default=_serialize_model)


def _serialize_model(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return orjson.Fragment(value.model_dump_json(by_alias=True))
    raise TypeError(type(value))
