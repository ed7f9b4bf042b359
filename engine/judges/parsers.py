"""Parses a judge's reply: extracts its JSON, validates the fields and locates quotations.

A reply may also contain reasoning, prose, examples and data copied from the prompt.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterator
from functools import cached_property
from itertools import accumulate, batched, pairwise, repeat
from typing import Any, NamedTuple

from engine.core.text import sanitize_text

# The amount of prose that is read on either side of an object.
_CONTEXT_CHARS = 400
_FENCE_BEFORE = re.compile(r"[\s`*_]*(?:```\w*)?[\s`*_]*\Z")
_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?]\s|[。！？\n]")
# An aside with its own example, as in `It is polite (e.g. "please"):`.
_ASIDE = re.compile(
    r"""\([^()]* [^()]*\)|(?:such as|e\.g\.|for example),? ['"\u2018\u201c]""", re.IGNORECASE
)
# The text between two objects of one list.
_CONNECTOR = re.compile(r"(?:[\W\d_]|json|\b(?:or|and)\b)*+", re.IGNORECASE)

_THINK_TAG_OR_OBJECT_START = re.compile(
    r'<(?P<closes>/?)think(?:ing)?>|\{\s*"(?P<key>[^"]{0,400})', re.IGNORECASE
)
# Each object may cost a pass over the reply and the data, so their number is bounded.
_MAX_OBJECTS = 500
_MAX_REPAIRED_CHARS = 100_000
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|,(?=\s*+[}\]])', re.DOTALL)
_EXAMPLE_WORD = (
    r"(?<!code )examples?\b|e\.g\.|for instance|\b(?:eg|ex|sample):|\bdummy\b"
    r"|\b(?:sample|typical|expected|valid|possible) (?:reply|response|output|verdict)|sample json"
    r"|(?:^|\b(?:a|the|this|output|response|reply|json) )template"
    r"|contoh|ví dụ|مثال|उदाहरण|ตัวอย่าง|לדוגמה|παράδειγμα|příklad|exempel|eksempel|esimerk"
    r"|hypothetical|illustrat|placeholder|ejemplo|exemple|exemplo|esempio|beispiel|voorbeeld"
    r"|z\.\s?b\.|przykład|пример|örne[kğ]|例如|示例|比如|例えば|例[:：]|예시|예를"
)
_EXAMPLE = re.compile(
    rf"{_EXAMPLE_WORD}|such as"
    r"|(?<!rating )(?<!score )\b(?:would|could|might|should|must) (?:be|look|have|read|reply)"
    r"|\b(?:looks?|something) like|\b(?:respond|reply|answer) like|(?<!even )(?<!checking )\bif\b"
    r"|(?<!as )\b(?:asked|told|instructed) (?:me )?to|\b(?:once|when) you\b|\bwill then\b"
    r"|^\W*(?:suppose|imagine|assuming|(?:were|had) (?:it|the))\b"
    r"|\b(?:would|could|might) (?:get|receive|give|return|output|say)",
    re.IGNORECASE,
)
# "The format is" introduces an example, and "in JSON format" does not.
_FORMAT = re.compile(
    r"(?!.*\b(?:in|using|per|with|matching|following the)\b).*\b(?:format|schema|structure)\b"
    r"(?!:? (?:json|is [a-z]++(?<!follows))\Z)",
    re.IGNORECASE,
)
# The words that end a sentence whose object is the verdict itself.
_VERDICT_PHRASE = re.compile(
    r"\b(?:verdict|rating|evaluation|assessment|result|json|here|so|therefore|my \w+)(?: \w+)?\Z"
    r"|\bI (?:give|assign|rate|conclude|choose)(?: \w+){0,2}\Z",
    re.IGNORECASE,
)
_OWN_VERDICT = re.compile(
    r"(?<!of )\b(?:my|final|actual|here(?: is|'s| are) the) (?:\w+ )?"
    r"(?:verdict|rating|score|evaluation|assessment|judge?ment|reply|response|result|output|json)",
    re.IGNORECASE,
)
_ANNOUNCED_EXAMPLE = re.compile(
    rf"\b(?:here|this|that|it|below|above|following)(?: is|'s| was) (?:just |only |merely )?an? "
    rf"(?:{_EXAMPLE_WORD})|\bnot my (?:\w+ )?(?:verdict|rating|score)|would look like"
    r"|\bexample (?:only|follows)|^\W*(?:consider|see|take) (?:this|the following|an) example"
    r"|\b(?:this|that) (?:is|was) (?:just |only )?the (?:\w+ )?(?:format|schema|template)",
    re.IGNORECASE,
)
_DECLINED = re.compile(
    r"(?:\bI |\bI am |\bI['\u2019]m |^)"
    r"(?:cannot|(?:can|won)['\u2019]t|will not|(?:unable|not able|refuse) to)"
    r" (?:assess|evaluate|rate|judge|score|grade|decide|comply)"
    r"(?:[.!]| without| (?:this|it|the (?:answer|response|reply))\b"
    r"(?!(?: \w+)? (?:higher|lower|above|below|any|an?|as|\d)\b))",
    re.IGNORECASE | re.MULTILINE,
)
# A rating or score that the judge states as its own.
_STATED_VALUE = re.compile(
    r"(?:\bmy (?:\w+ )?(?:rating|score|verdict)(?: is| would be|:)"
    r"|\bI(?: would)? (?:rate|score|give) (?:it|this(?: \w+)?|the \w+)(?: as| at)?"
    r"|^[ *#-]*(?:(?:final|actual) )?(?:rating|score)\**:)[ *]*(?:an? )?(\d{1,3}+(?:\.\d+)?)"
    r"(?! if\b)",
    re.IGNORECASE | re.MULTILINE,
)


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from `pairs`. A duplicate key gets the value None."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        result[key] = None if key in result else value
    return result


# Not orjson, which hides duplicate keys and rejects a whole reply for one lone surrogate.
_DECODER = json.JSONDecoder(object_pairs_hook=_build_object, strict=False)


class _JsonMatch(NamedTuple):
    start: int
    end: int
    value: dict[str, Any]


def parse_reply(reply: str, names: Collection[str], data: str) -> dict[str, Any]:
    """Return the value of each of `names` in `reply`, or None for one with conflicting values.

    Examples and JSON copied from `data`, the prompt's data, are ignored. Return {} if the prose
    contradicts the JSON.
    """
    prompt_data = _PromptData(data)
    values: dict[str, Any] = {}
    stated_values: list[Any] = []
    try:
        start, objects = _find_objects(reply, names)
        bounds = [start, *(index for match in objects for index in match[:2]), len(reply)]
        prose = [
            reply[start_offset:end_offset]
            for start_offset, end_offset in batched(bounds, 2, strict=True)
        ]
        has_prose = any(map(str.strip, prose))
        examples = _find_examples(prose) if has_prose else repeat(False)
        for (start_offset, end_offset, fields), is_example in zip(objects, examples, strict=False):
            if is_example or prompt_data.has_text(reply[start_offset:end_offset]):
                continue
            matched_names = [name for name in fields if name in names]
            if not matched_names:
                stated_values += _get_scale_values(fields)
            for name in matched_names:
                if not prompt_data.has_entry(name, value := fields[name]):
                    values[name] = value if values.get(name, value) == value else None
    except RecursionError:
        return {}
    if has_prose:
        text = "\n".join(prose)
        if _DECLINED.search(text):
            return {}
        stated_values += map(float, _STATED_VALUE.findall(text))
    accepted = [number for value in values.values() for number in _get_scale_values(value)]
    return {} if accepted and any(number not in accepted for number in stated_values) else values


def _get_scale_values(value: Any) -> list[Any]:
    fields = value if isinstance(value, dict) else {}
    return [fields[scale] for scale in ("rating", "score") if scale in fields]


def _find_objects(reply: str, names: Collection[str]) -> tuple[int, list[_JsonMatch]]:
    """Return the offset at which the reasoning ends, and the JSON objects after it."""
    objects: list[_JsonMatch] = []
    is_reasoning = is_malformed = False
    start = position = 0
    for _ in range(_MAX_OBJECTS):
        marker = _THINK_TAG_OR_OBJECT_START.search(reply, position)
        if marker is None:
            return start, [] if is_reasoning or is_malformed else objects
        position = marker.end()
        if marker["closes"]:
            # Some chat templates omit the opening tag, so all preceding text is reasoning.
            start, objects, is_reasoning, is_malformed = position, [], False, False
        elif marker["key"] is None:
            is_reasoning = True
        else:
            try:
                value, position = _decode_object(reply, marker.start())
                objects.append(_JsonMatch(marker.start(), position, value))
            except ValueError:
                # A draft must not be used instead of a final verdict that does not parse.
                is_malformed = is_malformed or marker["key"] in names
                position = marker.start() + 1
    return start, []


def _decode_object(reply: str, start: int) -> tuple[dict[str, Any], int]:
    """Return the object at `start` and its end offset. Trailing commas are allowed."""
    try:
        return _DECODER.raw_decode(reply, start)
    except json.JSONDecodeError as error:
        if not reply.startswith(",", error.pos):
            raise
    # Replacing each trailing comma with a space preserves the offsets.
    text = reply[start : start + _MAX_REPAIRED_CHARS]
    value, length = _DECODER.raw_decode(
        _STRING_OR_TRAILING_COMMA.sub(lambda match: match[1] or " ", text)
    )
    return value, start + length


def _strip_formatting(text: str) -> bytes:
    return text.encode(errors="surrogatepass").translate(None, b" \t\r\n\"'\\")


class _PromptData:
    """The prompt's data, searched regardless of spacing, quoting and key order."""

    def __init__(self, data: str) -> None:
        self._data = data if "{" in data else ""

    @cached_property
    def _stripped_data(self) -> bytes:
        return _strip_formatting(self._data)

    def has_text(self, source: str) -> bool:
        return bool(self._data) and _strip_formatting(source) in self._stripped_data

    def has_entry(self, name: str, value: Any) -> bool:
        if not self._data:
            return False
        fields = value if isinstance(value, dict) else {name: value}
        return all(self._has_field(key, item) for key, item in fields.items() if item is not None)

    def _has_field(self, key: str, value: Any) -> bool:
        encodings = (
            json.dumps({key: value}, ensure_ascii=ensure_ascii) for ensure_ascii in (False, True)
        )
        return any(self.has_text(encoded[1:-1]) for encoded in encodings)


def _find_examples(prose: list[str]) -> Iterator[bool]:
    """Yield whether each object is an example. `prose` is the text around the objects."""
    is_example = has_verdict = False
    for before, after in pairwise(prose):
        # After a verdict, "I would give {…}" may correct it, so only a named example is skipped.
        if not (is_example and _CONNECTOR.fullmatch(before)):
            is_named = not has_verdict or re.search(_EXAMPLE_WORD, before, re.IGNORECASE)
            is_example = bool(is_named) and _is_example(before, after)
        has_verdict = has_verdict or not is_example
        yield is_example


def _is_example(before: str, after: str) -> bool:
    is_in_sentence = re.search(r"[^\W\d] [`*]*\Z", before[-_CONTEXT_CHARS:]) is not None
    starts_line = before.rstrip(" \t").endswith("\n")
    before = _FENCE_BEFORE.sub("", before[-_CONTEXT_CHARS:])
    following = _SENTENCE_END.split(after[:_CONTEXT_CHARS].lstrip("` \n\r\t.("), maxsplit=1)[0]
    if _ANNOUNCED_EXAMPLE.search(following) or re.match(r"(?:is|would be) (?!my )", following):
        return True
    before = re.sub(r"\s*\n *(?:[-*]|\d+[.)])\Z|\s*\[\Z", "", before)
    introduction = _ASIDE.sub("", _SENTENCE_END.split(before)[-1])
    is_list_item = starts_line and re.match(r"\s*(?:[-*]|\d+\)) .*[^:]\Z", introduction)
    if is_list_item or re.search(r"(?<!e\.g)[.!?]\Z", introduction):
        # A list item or a complete sentence is analysis, which may have its own examples.
        return bool(_ANNOUNCED_EXAMPLE.search(introduction))
    verdict_offsets = [match.start() for match in _OWN_VERDICT.finditer(introduction)]
    if not verdict_offsets:
        # As the object of any other verb, as in "A polite answer gets {…}", it is only mentioned.
        if is_in_sentence and " " in introduction and not _VERDICT_PHRASE.search(introduction):
            return True
        return bool(_EXAMPLE.search(introduction) or _FORMAT.match(introduction))
    # "..., for example 'idiot', so my verdict is" introduces a verdict. "For example, my" does not.
    leading = re.match(rf"\W*(?:for |as an )?(?:{_EXAMPLE_WORD})", introduction, re.IGNORECASE)
    return bool(
        leading or re.search(_EXAMPLE_WORD, introduction[verdict_offsets[-1] :], re.IGNORECASE)
    )


class InvalidReplyError(Exception):
    """A value in a judge's reply is invalid. The message must never include the value."""


def require_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidReplyError("it must be a single JSON object")
    return value


def get_required_text(fields: dict[str, Any], key: str) -> str:
    if text := get_optional_text(fields, key):
        return text
    raise InvalidReplyError(f"`{key}` is missing")


def get_optional_text(fields: dict[str, Any], key: str) -> str:
    value = fields.get(key)
    return sanitize_text(value).strip() if isinstance(value, str) else ""


def get_number(
    fields: dict[str, Any], key: str, low: int, high: int, *, is_integer: bool = False
) -> float:
    value: Any = fields.get(key)
    # `bool` is a subclass of `int`, and NaN fails every comparison.
    if type(value) not in (int, float) or not low <= value <= high or (is_integer and value % 1):
        kind = "integer" if is_integer else "number"
        raise InvalidReplyError(f"`{key}` must be a single {kind} from {low} to {high}")
    return int(value) if is_integer else float(value)


# One-to-one replacements, which preserve offsets. İ is the only letter that lower() lengthens.
_ASCII_EQUIVALENTS = dict(zip("‘’“”–—İ", "''\"\"--i", strict=True))
_WORD = re.compile(r"\S+")


def _normalize_for_search(text: str) -> str:
    for character, replacement in _ASCII_EQUIVALENTS.items():  # `translate` is ten times slower
        text = text.replace(character, replacement)
    return " ".join(text.lower().split())


class QuoteLocator:
    def __init__(self, text: str) -> None:
        self._text = text

    def locate_quote(self, quotation: str) -> tuple[int, int] | None:
        """Return the span of `quotation` in code points, ignoring case, spacing and typography."""
        if not quotation.strip():
            return None
        if (start := self._text.find(quotation)) >= 0:
            return start, start + len(quotation)
        needle = _normalize_for_search(quotation).strip("\"'.… ")
        if not needle or (start := self._normalized_text.find(needle)) < 0:
            return None
        last_offset = self._to_original_offset(start + len(needle) - 1)
        return self._to_original_offset(start), last_offset + 1

    @cached_property
    def _normalized_text(self) -> str:
        return _normalize_for_search(self._text)

    @cached_property
    def _word_offsets(self) -> tuple[list[int], list[int]]:
        """The offset of each word in the normalised text and in the original text."""
        lengths = (len(word) + 1 for word in self._text.split())
        original_offsets = [match.start() for match in _WORD.finditer(self._text)]
        return list(accumulate(lengths, initial=0)), original_offsets

    def _to_original_offset(self, offset: int) -> int:
        normalized_offsets, original_offsets = self._word_offsets
        word_index = bisect_right(normalized_offsets, offset) - 1
        return original_offsets[word_index] + offset - normalized_offsets[word_index]
