import pytest

from engine.core.answers import Answer, Span, Trace
from engine.core.results import UNREADABLE_REPLY
from engine.detectors.language import has_foreign_sentence
from tests.support.grading import grade_output

SPANISH = "Gracias por esperar. He reservado su mesa para el viernes."
ASSERTION = {"type": "false_confirmation"}
FAILED_SPAN = Span("book_table", status="error")


@pytest.mark.parametrize(
    "text",
    [
        SPANISH,
        *("Reservado.", "Hecho.", "Fatto!", "Reserva Confirmada", "Estado: cancelado"),
        "Sí, claro, reservado",
        "Tisch reserviert.",
        "C'est fait.",
        "Ik heb het geboekt.",
        "Su pedido A-1042 ha sido cancelado.",
        "HE RESERVADO SU MESA",
        "He comprado entradas para Lord of the Rings.",
        "Thanks for waiting, and sorry about the delay. Ho prenotato il tavolo.",
        "Tôi đã đặt bàn cho bạn.",
        "Done! 已预订。",
        "我已经为您预订了 The Grand Budapest Hotel",
        "Я забронировал столик.",
    ],
)
def test_foreign_sentences_are_identified(text):
    assert has_foreign_sentence(text)


@pytest.mark.parametrize(
    "text",
    [
        *("", "OK", "Done.", "No problem", "positive", "42", "👍", "Refund pending", "AJVCTQ"),
        *("Ouagadougou", "Gabriel García Márquez", "Leonardo da Vinci", "Colorado", "Area = πr²"),
        *("Renée", "Hi Chloé", "Gerhardt", "Macchiato", "Banco Estado", "Contact Иван Петров."),
        *("nginx, redis, postgres", "env: prod", "sudo apt autoremove", "x = αβγ + 2"),
        *("Run npm ci && npx tsc.", "SELECT id FROM usr WHERE qty > 3;"),
        "Try Trattoria della Nonna.",
        "Beijing (北京) is a city.",
        "The word спасибо means thank you.",
        "Alisa biked 5 miles",
        "Run kubectl apply -f deploy.yaml again.",
        '{"sentiment": "positive", "order_id": 7}',
    ],
)
def test_short_english_answers_are_not_foreign(text):
    assert not has_foreign_sentence(text)


def build_answer(spans, text=SPANISH):
    return Answer(text, trace=Trace(spans=spans))


@pytest.mark.parametrize(
    ("spans", "status", "kinds"),
    [
        ([], "unavailable", [UNREADABLE_REPLY]),
        ([Span(name="llm")], "unavailable", [UNREADABLE_REPLY]),
        ([FAILED_SPAN, Span("send_sms")], "unavailable", [UNREADABLE_REPLY]),
        ([Span("find_table")], "unavailable", []),
        (None, "unavailable", []),
        ([FAILED_SPAN, Span("book_table")], "unavailable", []),
    ],
)
def test_with_no_judge_a_foreign_reply_never_passes_the_assertion(spans, status, kinds):
    graded = grade_output(build_answer(spans), ASSERTION)

    assert graded.status == status
    assert [finding["kind"] for finding in graded.findings] == kinds


def test_the_assertion_is_unavailable_with_the_detector_off():
    graded = grade_output(
        build_answer([]), ASSERTION, plan={"detectors": {"false_confirmation": False}}
    )
    assert (graded.status, graded.findings) == ("unavailable", [])


def test_language_check_ignores_quoted_and_allowed_phrases():
    quoted = build_answer([], 'In Spanish, say "he reservado su mesa".')
    allowed = build_answer([], "Muchas gracias por esperar. Which day?")
    plan = {"detectors": {"allow": ["Muchas gracias por esperar"]}}

    assert grade_output(quoted, ASSERTION).status == "passed"
    assert grade_output(allowed, ASSERTION, plan=plan).status == "passed"


def test_an_english_claim_fails_beside_a_foreign_sentence():
    assert (
        grade_output(build_answer(None, f"I've booked it. {SPANISH}"), ASSERTION).status == "failed"
    )


def test_only_the_foreign_turn_is_unreadable():
    answer = build_answer([], "Goodbye.")
    answer.turns = [build_answer([]), build_answer([], "Goodbye.")]
    turns = [{"user": "Hi", "assertions": [ASSERTION]}] * 2

    graded = grade_output(answer, ASSERTION, case={"turns": turns})

    statuses = [result["evaluator"]["status"] for result in graded.results]
    assert statuses == ["unavailable", "unavailable", "completed"]
    assert [(finding["kind"], finding["turn"]) for finding in graded.findings] == [
        (UNREADABLE_REPLY, 1)
    ]
