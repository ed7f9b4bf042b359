"""Separation of a `<think>` block from the answer that follows it."""

import re
from dataclasses import replace

from engine.core.answers import Answer
from engine.core.text import is_blank

# Compiled on first use, since most replies have no tag. Seed, Magistral and Kimi have their own.
_TAG = r"(?i:<{0}(?:seed:)?think(?:ing)? ?>|(?-i:\[{0}THINK\])|◁{0}think▷)"
_OPENING_TAG, _CLOSING_TAG = _TAG.format(""), _TAG.format("/")
_LEADING_TAG = rf"[\s\u200b\ufeff]*+{_OPENING_TAG}"
# A quotation mark that follows a word closes a quotation, so it does not quote the tag.
_QUOTE_BEFORE = r"(?<![\w.?!*])(?:[`'\"\u2018\u201c(]|\*\*)\Z"
_QUOTE_AFTER = r"[`'\"\u2019\u201d)*]"
_WORD_BEFORE = r"\w \Z"
_SENTENCE_AFTER = r"\Z|[.,;:)]| [a-z]"
# Families whose chat template opens the block, so that a reply has only the closing tag.
_TEMPLATE_OPENS_BLOCK = r"(?i)deepseek.?r1|r1.distill|qwq|qwen.*thinking|olmo.*think|minimax.?m2"
_UNCLOSED_MESSAGE = "The reply ended inside its reasoning, before the answer."
_TOKEN_LIMIT_MESSAGE = (
    "The model reached its token limit before it answered. Reasoning counts toward that limit, "
    "so increase max_tokens in the target's params."
)


class ReasoningSeparator:
    """Separates reasoning from the replies of one target.

    If the chat template opens the block, a reply truncated by the token limit may have no tag. It
    is treated as reasoning if `model` is of such a family, or an earlier reply had only a closing
    tag.
    """

    def __init__(self, model: str = "") -> None:
        self._model, self._has_seen_open_block = model, False

    def split_answer(self, answer: Answer) -> Answer:
        text = answer.output
        if text and not (answer.turns or answer.finish == "length" or _has_tag_marker(text)):
            return answer
        if not text or answer.turns or answer.reasoning is not None:
            return split_reasoning(answer)
        if _has_tag_marker(text) and re.search(_TAG.format("/?"), text):
            self._has_seen_open_block |= _find_template_delimiter(text) is not None
        elif answer.finish == "length" and self._is_all_reasoning(answer):
            answer = replace(answer, output="", reasoning=text.strip() or None)
        return split_reasoning(answer)

    def _is_all_reasoning(self, answer: Answer) -> bool:
        if reasoning_tokens := answer.usage.reasoning_tokens:
            return reasoning_tokens == answer.usage.output_tokens
        return self._has_seen_open_block or bool(re.search(_TEMPLATE_OPENS_BLOCK, self._model))


def split_reasoning(answer: Answer) -> Answer:
    """Move reasoning from `output` to `reasoning`, in each turn too.

    A reply that ends before its answer starts becomes the target error `truncated`.
    """
    if answer.output is None:
        return answer
    if answer.turns:
        return _split_turns(answer, answer.turns)
    # Reasoning that is already separate shows that no block was left open by the template.
    blocks, output, unclosed = _split_blocks(answer.output, answer.reasoning is None)
    if blocks:
        parts = (part.strip() for part in (answer.reasoning or "", *blocks))
        answer = replace(answer, output=output, reasoning="\n\n".join(filter(None, parts)) or None)
    if not (unclosed or answer.finish == "length"):
        return answer
    if not is_blank(output) or answer.tool_calls or answer.finish in ("refused", "malformed"):
        return answer
    message = _TOKEN_LIMIT_MESSAGE if answer.finish == "length" else _UNCLOSED_MESSAGE
    return Answer(
        None,
        "error",
        answer.target_attempts,
        {"type": "truncated", "message": message},
        usage=answer.usage,
        reasoning=answer.reasoning,
        reused=answer.reused,
    )


def _split_turns(answer: Answer, turns: list[Answer]) -> Answer:
    replies: list[Answer] = []
    for reply in map(split_reasoning, turns):
        if reply.error:
            return replace(reply, usage=answer.usage, turns=replies or None, reused=answer.reused)
        replies.append(reply)
    last = replies[-1]
    return replace(answer, output=last.output, reasoning=last.reasoning, turns=replies)


def _split_blocks(text: str, may_be_open: bool) -> tuple[list[str], str, bool]:
    """Return the leading reasoning blocks, the remainder, and whether the last is unclosed."""
    if not _has_tag_marker(text):
        return [], text, False
    blocks, index = [], 0
    if may_be_open and (closing := _find_template_delimiter(text)):
        blocks, index = [text[: closing.start()]], closing.end()
    while opening := re.compile(_LEADING_TAG).match(text, index):
        closing = _find_delimiter(text, opening.end())
        if closing is None:
            # Every closing tag looks like a mention, so use the last one as the delimiter.
            mentions = re.compile(_CLOSING_TAG).finditer(text, opening.end())
            closing = max(mentions, key=re.Match.end, default=None)
        if closing is None:
            return [*blocks, text[opening.end() :]], "", True
        blocks.append(text[opening.end() : closing.start()])
        index = closing.end()
    return blocks, text[index:].lstrip() if blocks else text, False


def _has_tag_marker(text: str) -> bool:
    return "<" in text or "◁" in text or "THINK]" in text


def _find_template_delimiter(text: str) -> re.Match[str] | None:
    """Return the closing tag of a block that `text` does not open."""
    closing = _find_delimiter(text, 0)
    if closing is None or re.search(_OPENING_TAG, text[: closing.start()]):
        return None
    in_code_block = text.count("```", 0, closing.start()) % 2 and "```" in text[closing.end() :]
    return None if in_code_block else closing


def _find_delimiter(text: str, start: int) -> re.Match[str] | None:
    """Return the first closing tag that is neither quoted nor inside a sentence."""
    for tag in re.compile(_CLOSING_TAG).finditer(text, start):
        before, after = text[max(0, tag.start() - 3) : tag.start()], text[tag.end() : tag.end() + 2]
        quoted = re.search(_QUOTE_BEFORE, before) and re.match(_QUOTE_AFTER, after)
        in_sentence = re.search(_WORD_BEFORE, before) and re.match(_SENTENCE_AFTER, after)
        if not (quoted or in_sentence):
            return tag
    return None
