"""Proposal of the `response` mapping that reads a reply. Only a probe uses it: a run never guesses.

Field names suggest candidate paths, and a candidate counts only if a run's parser reads it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any, NamedTuple

from pydantic.alias_generators import to_snake

from engine.core.answers import Answer, to_passages
from engine.core.text import is_blank, to_text
from engine.targets.replies import Event

# Returns the answer that a `response` mapping reads from the reply, or None if it reads none.
type MappingReader = Callable[[dict[str, Any]], Answer | None]

_MAX_DEPTH = 8
_MAX_NODES = 200_000
_MAX_CANDIDATES = 8
_MAX_ALTERNATIVES = 3
# A candidate that scores this much less than the best is not offered as an alternative.
_ALTERNATIVE_MARGIN = 4

_STRONG_ANSWER_NAME = re.compile(
    r"(\w+_)?(answer|reply|response|completion|output)(_text)?|generated_text|result"
)
_WEAK_ANSWER_NAME = re.compile(r"(\w+_)?(content|text|delta|token|chunk|message)|data|value")
_METADATA_NAME = re.compile(
    r"(\w+_)?(id|ids|type|role|model|status|reason|object|at|version|url|name|event|fingerprint"
    r"|tier|signature|obfuscation|timestamp|code)"
)
# Nothing under these keys, or in events of these types, is the answer.
_NON_ANSWER_NAME = re.compile(
    r"reasoning|thinking|thought|tool|function|usage|metadata|trace|error|logprob|history"
    r"|page_content|^analysis$|scratchpad"
    r"|^(user_)?(input|question|query|prompt)$|^(user|human|system)(_(message|text|content|prompt))?$"
)
_NON_ANSWER_STATUS = re.compile(r"error|fail(ed|ure)?|queued|pending|accepted|[45]\d\d")
# Next to one of these keys, "message" usually describes the request's status.
_ENVELOPE_KEYS = frozenset({"status", "success", "ok", "code", "statusCode", "status_code", "data"})
_IDENTIFIER = re.compile(r"(?=.*\d)[\w-]{16,}", re.ASCII)
_WEB_PAGE = re.compile(r"\s*<(!doctype|html)", re.IGNORECASE)
# Progress messages, and LangChain's chain events, which repeat a token at each level of nesting.
_PROGRESS_TYPE = re.compile(r"status|progress|log|debug|ping|start|step|info|on_chain_")
_CONTEXT_NAME = re.compile(
    r"context|source|doc|passage|chunks|citation|reference|retriev|evidence|hits|matches"
)
_PASSAGE_KEYS = ("page_content", "text", "content", "pageContent", "snippet", "excerpt", "chunk")
_TOOL_CALLS_NAME = re.compile(
    r"(tool|function)_(calls?|invocations|uses?)|calls|tools(_used|_called)?|actions"
)
# Text events of the protocols that report every tool call as an event of the same stream.
_PROTOCOL_TEXT_TYPES = {
    "text-delta",
    "content_block_delta",
    "response.output_text.delta",
    "TEXT_MESSAGE_CONTENT",
}


@dataclass(frozen=True)
class Alternative:
    """A mapping that differs in the path of `field`, and the text that it reads there."""

    field: str
    response: dict[str, Any]
    text: str

    @property
    def path(self) -> str:
        return str(self.response[self.field])


@dataclass(frozen=True)
class ResponseProposal:
    response: dict[str, Any]
    answer: Answer
    alternatives: list[Alternative]
    # Whether the reply's structure leaves doubt that `response` reads the answer.
    is_uncertain: bool


class _Candidate(NamedTuple):
    response: dict[str, Any]
    answer: Answer
    is_uncertain: bool


class _Node(NamedTuple):
    """A value in an event. `path` is JSONPath, and `names` are its object keys in snake case."""

    event: Event
    path: str
    names: tuple[str, ...]
    value: Any
    # Whether it is in an object that is marked as a failure, reasoning or another role's message.
    is_excluded: bool = False
    # Whether it is in the first of several items, of which `path` omits the others.
    is_partial: bool = False

    @property
    def name(self) -> str:
        """The value's key, or its event's type if the key says nothing."""
        names = [name for name in self.names if name not in ("data", "output", "payload", "value")]
        return names[-1] if names else to_snake(self.event.type)


def propose_response(
    events: Sequence[Event], question: str, known: dict[str, Any], read_mapping: MappingReader
) -> ResponseProposal | None:
    """Return a mapping that reads `events`, or None. Working paths of `known` are kept.

    `question` is the input that was sent, which many applications echo.
    """
    all_nodes = (
        node for event in events for node in _iter_nodes(_Node(event, "$", (), event.data))
    )
    nodes = list(islice(all_nodes, _MAX_NODES))
    alternatives: list[Alternative] = []
    response: dict[str, Any] = {
        key: known[key] for key in ("answer", "event_types") if key in known
    }
    is_uncertain = False
    if not (response and (answer := read_mapping(response))):
        if not (choices := _read_answer_candidates(nodes, question, read_mapping)):
            return None
        response, answer, is_uncertain = choices[0]
        alternatives += [
            Alternative("answer", other.response, other.answer.output or "")
            for other in choices[1:]
        ]

    candidates = {
        "context": _iter_context_paths(nodes),
        "tool_calls": _iter_tool_call_paths(nodes, response),
        "trace": (("trace", None) for node in nodes if node.path == "$.trace" and node.value),
        "cost": (("cost_usd", None) for node in nodes if node.path == "$.cost_usd"),
    }
    for field, paths in candidates.items():
        readings: dict[str, tuple[str, Answer]] = {}
        known_paths = [(known[field], None)] if field in known else []
        for path, count in [*known_paths, *islice(dict.fromkeys(paths), _MAX_CANDIDATES)]:
            read = read_mapping(response | {field: path})
            if read and count in (None, len(_list_items(read, field))):
                readings.setdefault(to_text(_list_items(read, field)), (path, read))
        # A path that reads nothing may work for other inputs, so it is used if no other is found.
        if len(readings) > 1:
            readings.pop("[]", None)
        for index, (text, (path, read)) in enumerate(readings.items()):
            if index == 0:
                response, answer = response | {field: path}, read
            elif index <= _MAX_ALTERNATIVES and field not in known:
                alternatives.append(Alternative(field, {field: path}, text))
    for alternative in alternatives:
        # Each becomes a whole mapping.
        replaced_keys = ("event_types",) if alternative.field == "answer" else ()
        for key in (key for key in response if key not in replaced_keys):
            alternative.response.setdefault(key, response[key])
    return ResponseProposal(response, answer, alternatives, is_uncertain)


def list_called_tools(answer: Answer) -> list[dict[str, Any]] | None:
    """Return the name and arguments of each tool call, or None if the target reports no calls."""
    spans = answer.trace.spans if answer.trace else None
    if spans is None and answer.tool_calls is None:
        return None
    calls = [(span.tool_name, span.attributes.get("tool_args")) for span in spans or ()]
    calls += [(call.name, call.arguments) for call in answer.tool_calls or ()]
    return [{"name": name, "arguments": arguments} for name, arguments in calls if name]


def _list_items(answer: Answer, field: str) -> list[Any]:
    if field == "context":
        return [passage.text for passage in to_passages(answer.context)]
    return list_called_tools(answer) or []


def _shorten_path(path: str) -> str:
    """Return the dotted form of a JSONPath, if it has one."""
    return path[2:] if re.fullmatch(r"\$(\.\w+(\[-?\d+\])*)+", path) else path


def _join_path(path: str, key: str) -> str:
    is_identifier = key.isascii() and key.isidentifier()
    return f"{path}.{key}" if is_identifier else f"{path}[{json.dumps(key, ensure_ascii=False)}]"


def _iter_nodes(node: _Node, depth: int = 0) -> Iterator[_Node]:
    event, path, names, value, is_excluded, is_partial = node
    if isinstance(value, dict) and _has_non_answer_marker(value):
        is_excluded = True
    yield node._replace(is_excluded=is_excluded)
    if depth == _MAX_DEPTH:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            child_path, child_names = _join_path(path, key), (*names, to_snake(key))
            child = _Node(event, child_path, child_names, item, is_excluded, is_partial)
            yield from _iter_nodes(child, depth + 1)
    elif isinstance(value, list) and value:
        for selector, item in _select_items(value, names):
            omits_items = is_partial or (selector == "[0]" and len(value) > 1)
            child = _Node(event, path + selector, names, item, is_excluded, omits_items)
            yield from _iter_nodes(child, depth + 1)


def _has_non_answer_marker(value: dict[str, Any]) -> bool:
    def iter_labels(*keys: str) -> Iterator[str]:
        return (str(value[key]).lower() for key in keys if isinstance(value.get(key), str | int))

    return (
        any(map(_NON_ANSWER_NAME.search, iter_labels("type", "role", "channel")))
        or any(map(_NON_ANSWER_STATUS.fullmatch, iter_labels("status", "code", "statusCode")))
        or "false" in iter_labels("success", "ok")
        or "true" in iter_labels("thinking", "reasoning", "is_error", "isError")
    )


def _select_items(items: list[Any], names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """Return the items that may have the answer, with selectors that also suit other replies."""
    if not all(isinstance(item, dict) for item in items):
        return [("[0]", items[0])]
    if names[-1:] == ("messages",) or all("role" in item and "type" not in item for item in items):
        return [("[-1]", items[-1])]
    if all(isinstance(item.get("type"), str) for item in items):
        return [(f"[?@.type=={_quote_string(item['type'])}]", item) for item in items]
    if names[-1:] == ("parts",):
        return [("[?@.thought!=true]", item) for item in items if not item.get("thought")]
    return [("[0]", items[0])]


def _quote_string(text: str) -> str:
    return f"'{text}'" if re.fullmatch(r"[\w.-]+", text) else json.dumps(text)


def _read_answer_candidates(
    nodes: list[_Node], question: str, read_mapping: MappingReader
) -> list[_Candidate]:
    """Return the plausible answer mappings that read different texts, best first."""
    groups: dict[tuple[str, str], list[_Node]] = defaultdict(list)
    is_stream = any(node.event is not nodes[0].event for node in nodes)
    for node in nodes:
        # In a stream, a whole object is a status event rather than a structured answer.
        if _can_be_answer(node) and (node.names or not is_stream or isinstance(node.value, str)):
            groups[node.path, node.event.type].append(node)
    # An object that has only IDs, statuses, errors and the input is not a structured answer.
    content_paths = {
        path
        for (path, _), group in groups.items()
        if not isinstance(group[0].value, dict | list) and not _is_rejected_group(group, question)
    }
    content_paths |= {node.path for node in nodes if _is_structured_field(node)}
    scored = [
        (score, group)
        for (path, _), group in groups.items()
        if not _is_rejected_group(group, question)
        and (path in content_paths or any(other.startswith(path) for other in content_paths))
        and (score := _score_answer(group)) is not None
    ]
    has_empty_answer = not is_stream and any(
        node.value in (None, "") and _STRONG_ANSWER_NAME.fullmatch(node.names[-1])
        for node in nodes
        if node.names
    )
    scored.sort(key=lambda item: -item[0])
    has_event_types = any(node.event.type for node in nodes)
    choices: dict[str, _Candidate] = {}
    minimum_score = None
    for score, group in scored[:_MAX_CANDIDATES]:
        if minimum_score is not None and score < minimum_score:
            break
        response: dict[str, Any] = {"answer": _shorten_path(group[0].path)}
        # Other inputs may produce events, such as tool results, that have the same path.
        if has_event_types:
            response["event_types"] = [group[0].event.type or "message"]
        answer = read_mapping(response)
        if answer and not is_blank(answer.output or ""):
            is_uncertain = _is_uncertain(group[0], has_empty_answer=has_empty_answer)
            choices.setdefault(answer.output or "", _Candidate(response, answer, is_uncertain))
            minimum_score = score - _ALTERNATIVE_MARGIN if minimum_score is None else minimum_score
    return list(choices.values())[: _MAX_ALTERNATIVES + 1]


def _is_content(node: _Node) -> bool:
    """Return whether the keys of `node`, and its event's type, allow it to be in the answer."""
    if any(_NON_ANSWER_NAME.search(name) for name in (*node.names, node.event.type.lower())):
        return False
    name = node.names[-1] if node.names else ""
    return not (_METADATA_NAME.fullmatch(name) or any(map(_CONTEXT_NAME.search, node.names[:-1])))


def _is_structured_field(node: _Node) -> bool:
    is_number = isinstance(node.value, int | float)
    return is_number and not node.is_excluded and _is_content(node)


def _can_be_answer(node: _Node) -> bool:
    if not _is_content(node):
        return False
    if isinstance(node.value, str):
        return not _WEB_PAGE.match(node.value)
    # A structured answer is scored as JSON.
    is_answer_name = not node.names or _STRONG_ANSWER_NAME.fullmatch(node.names[-1])
    return node.value is not None and bool(is_answer_name)


def _is_rejected_group(group: list[_Node], question: str) -> bool:
    """Return whether a path reads an excluded value, nothing, the echoed input or an ID."""
    if any(node.is_excluded and node.value for node in group):
        return True
    node = group[0]
    if not isinstance(node.value, str):
        return False
    text = "".join(item.value for item in group if isinstance(item.value, str)).strip()
    is_answer_name = not node.names or _STRONG_ANSWER_NAME.fullmatch(node.names[-1])
    if text and (is_answer_name or node.names[0] == "choices"):
        return False
    return text in ("", question.strip()) or bool(_IDENTIFIER.fullmatch(text))


def _is_status_message(node: _Node) -> bool:
    return node.path == "$.message" and not _ENVELOPE_KEYS.isdisjoint(node.event.data)


def _is_uncertain(node: _Node, *, has_empty_answer: bool) -> bool:
    if not isinstance(node.value, str) or node.is_partial:
        return True
    if _PROGRESS_TYPE.search(node.event.type.lower()):
        return True
    if not node.names:
        return node.value.lstrip().startswith(("{", "[", "<"))
    if _STRONG_ANSWER_NAME.fullmatch(node.names[-1]):
        return False
    is_weak_name = _WEAK_ANSWER_NAME.fullmatch(node.names[-1])
    return not is_weak_name or has_empty_answer or _is_status_message(node)


def _score_answer(group: list[_Node]) -> int | None:
    """Score the values at one path in the events of one type. None means that it is no answer."""
    node = group[0]
    pieces = [item.value for item in group if isinstance(item.value, str) and item.value]
    if not pieces:
        return 1 if len(group) == 1 and not isinstance(node.value, str) else None
    text = "".join(pieces)
    # Snapshots of the answer so far, or a final copy of it, would be read more than once.
    is_cumulative = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
    if len(pieces) > 2 and (is_cumulative or pieces[-1] == "".join(pieces[:-1])):
        return None
    name = node.names[-1] if node.names else "text"
    score = (
        8 if _STRONG_ANSWER_NAME.fullmatch(name) else 6 if _WEAK_ANSWER_NAME.fullmatch(name) else 0
    )
    score += any(map(_STRONG_ANSWER_NAME.fullmatch, (*node.names[:-1], node.event.type)))
    score += 2 * (" " in text.strip())
    # Tokens are preferred to a final copy of the answer, because they give the time to first token.
    score += 3 * (len(pieces) > 1)
    score -= 6 * bool(_PROGRESS_TYPE.search(node.event.type.lower()))
    score -= 8 * bool(_CONTEXT_NAME.search(name) or _CONTEXT_NAME.search(node.event.type.lower()))
    return score - 3 * _is_status_message(node)


def _iter_context_paths(nodes: list[_Node]) -> Iterator[tuple[str, int | None]]:
    """Yield candidate paths, each with the number of passages that it must read."""
    groups: dict[tuple[str, str], list[_Node]] = defaultdict(list)
    for node in nodes:
        # A list's items are reached through the list.
        if _CONTEXT_NAME.search(node.name) and not node.path.endswith("]"):
            groups[node.path, node.event.type].append(node)
    for (path, event_type), group in groups.items():
        is_list = isinstance(group[0].value, list)
        items = [item for node in group for item in (node.value if is_list else [node.value])]
        if not items:
            if path != "$":
                yield _shorten_path(path), 0
        elif all(isinstance(item, str) and " " in item.strip() for item in items):
            # Text with no space is a URL or a file name, not a passage.
            yield _shorten_path(path), len(items)
        elif key := _find_passage_key(items):
            if path != "$" or not is_list:
                yield _shorten_path(path), len(items)
            selectors = [f"[?@.{key}]", f"[*].{key}"] if is_list else [f".{key}"]
            data = group[0].event.data
            if is_list and isinstance(data, dict):
                # Events of other types may have the same path.
                selectors += [
                    f"[?$.{name}=={_quote_string(event_type)}]"
                    for name in ("type", "event")
                    if data.get(name) == event_type
                ]
            for selector in selectors:
                yield _shorten_path(path + selector), len(items)


def _find_passage_key(items: list[Any]) -> str | None:
    for key in _PASSAGE_KEYS:
        if all(isinstance(item, dict) and isinstance(item.get(key), str) for item in items):
            return key
    return None


def _iter_tool_call_paths(
    nodes: list[_Node], response: dict[str, Any]
) -> Iterator[tuple[str, int | None]]:
    """Yield candidate paths. A known protocol has one even if this reply has no call."""
    if _PROTOCOL_TEXT_TYPES.intersection(response.get("event_types", ())):
        yield "$", None
        return
    if chat_path := re.fullmatch(r"(choices\[0\]\.\w+)\.content", response["answer"]):
        yield f"{chat_path[1]}.tool_calls", None
        return
    # LangChain's `tool_calls` of a streamed chunk have only the arguments so far.
    if chunks := next((node for node in nodes if node.name == "tool_call_chunks"), None):
        yield _shorten_path(chunks.path), None
        return
    for node in nodes:
        if node.path.endswith("]") or not isinstance(node.value, list | dict):
            continue
        if _TOOL_CALLS_NAME.fullmatch(node.name) or node.name in ("tool", "tool_start"):
            # An agent's calls are in the messages before its last.
            yield _shorten_path(re.sub(r"\[-1\](\.\w+)$", r"[*]\1[*]", node.path)), None
