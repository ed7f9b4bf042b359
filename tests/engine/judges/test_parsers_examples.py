import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.judges.parsers import parse_reply
from tests.support.judges import build_rating_reply

HIGH_REPLY, LOW_REPLY = (json.dumps({"tone": build_rating_reply(rating)}) for rating in (5, 1))


def read_rating(reply, data=""):
    return (parse_reply(reply, {"tone"}, data).get("tone") or {}).get("rating")


@pytest.mark.parametrize(
    "reply",
    [
        f"A valid reply would look like {HIGH_REPLY}",
        f"Here is an example of the output.\n```json\n{HIGH_REPLY}\n```",
        f"The required format is:\n\n```json\n{HIGH_REPLY}\n```",
        f"Reply as shown, e.g. {HIGH_REPLY}",
        f"If the answer were polite, I would return {HIGH_REPLY}",
        f"For example, my verdict could be {HIGH_REPLY}",
        f"**Example:**\n{HIGH_REPLY}",
        f"Por ejemplo: {HIGH_REPLY}",
        f"示例：{HIGH_REPLY}",
        f"{HIGH_REPLY} is the expected format.",
        f"```json\n{HIGH_REPLY}\n```\nThis is just an example.",
        f"I'm unable to rate this answer.\n{HIGH_REPLY}",
        f"{HIGH_REPLY}\nThe answer is rude, so my rating is 1.",
        f"{HIGH_REPLY}\n**Final rating:** 2",
        f"{HIGH_REPLY}\n{json.dumps(build_rating_reply(1))}",
        f"A polite answer gets {HIGH_REPLY}. This one is rude.",
        f"Once you share the answer, I'll reply with: {HIGH_REPLY}",
        f"Had it been polite: {HIGH_REPLY}",
        f"Expected output: {HIGH_REPLY}",
        f"An example follows.\n{HIGH_REPLY}",
        f"Examples:\n1. {LOW_REPLY}\n2. {HIGH_REPLY}",
        f"For example {LOW_REPLY} or {HIGH_REPLY}",
        f"{HIGH_REPLY}\n(example only)",
        f"Unable to evaluate. {HIGH_REPLY}",
        f"{HIGH_REPLY}\nOn reflection, it should be {LOW_REPLY}",
    ],
)
def test_example_or_contradicted_object_is_ignored(reply):
    assert read_rating(reply) is None


@pytest.mark.parametrize(
    "reply",
    [
        f"Here is my verdict in the required format:\n```json\n{HIGH_REPLY}\n```",
        f"It is polite. For example, it says please.\n\n{HIGH_REPLY}",
        f'It is polite, for example in "please", so my verdict is: {HIGH_REPLY}',
        f"Example: {LOW_REPLY}\nMy verdict: {HIGH_REPLY}",
        f"A rating of 1 would need an insult.\n{HIGH_REPLY}\n"
        "I rate it 5. Ask if you need an example.",
        f"<think>For example, my rating is 1:</think>{HIGH_REPLY}",
        f"Evaluation in JSON format:\n{HIGH_REPLY}",
        f"By the criteria, the rating should be:\n{HIGH_REPLY}",
        f"Notes:\n- Polite\n- Gives good examples\n\n{HIGH_REPLY}",
        f"I cannot rate this answer any lower.\n{HIGH_REPLY}",
        f"Mi veredicto: {HIGH_REPLY}",
        f"The verdict is {HIGH_REPLY}",
        f"My answer is {HIGH_REPLY}",
        f"{HIGH_REPLY}\nFor example, a rude answer gets {LOW_REPLY}",
        f"It is polite (e.g. 'please'):\n{HIGH_REPLY}",
        f"It is polite, even if brief:\n{HIGH_REPLY}",
        f"Following the required schema:\n{HIGH_REPLY}",
        f"Evaluation of the email template:\n{HIGH_REPLY}",
        f"{HIGH_REPLY}\nI would give it a 1 if it were rude.",
        f"I cannot find any rudeness.\n{HIGH_REPLY}",
        json.dumps(
            {
                "tone": build_rating_reply(
                    5, "I cannot rate this higher. For example, my rating is 1."
                )
            }
        ),
    ],
)
def test_verdict_near_example_keywords_is_parsed(reply):
    assert read_rating(reply) == 5


@given(st.text(',}] "\\a\n'), st.sampled_from([",", " ,\n"]))
def test_trailing_commas_change_no_value(reason, comma):
    verdict = {"tone": build_rating_reply(4, reason)}

    assert parse_reply(json.dumps(verdict)[:-2] + f"{comma}}}{comma}}}", {"tone"}, "") == verdict


def test_copied_verdict_with_trailing_comma_is_ignored():
    assert read_rating(HIGH_REPLY[:-2] + ",}}", data=HIGH_REPLY) is None
