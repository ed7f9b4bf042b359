import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.claims.claim import score_claims
from engine.claims.lexical import verify_claims

POLICY_CHUNKS = [
    "Refunds are available within 30 days of purchase. Exchanges are available within 14 days.",
    "The Basic plan costs $10 per month and the Pro plan costs $25 per month.",
    "Gift cards cannot be returned. Shipping is free for orders above $1,000.",
    "Acme was founded by Dr. Maria Lopez in Lisbon. It employs 2.5 million people.",
    "Paris is the capital of France. Berlin is the capital of Germany.",
    "Members who do not pay lose access, but their data is kept for one year.",
]


def list_verdicts(answer, chunks=POLICY_CHUNKS):
    return [claim["verdict"] for claim in verify_claims(answer, chunks)]


@pytest.mark.parametrize(
    "answer",
    [
        "Refunds are available within 30 days of purchase.",
        "You can get a refund within thirty days of your purchase.",
        "According to the provided context, the **Pro plan** costs 25 dollars a month [2].",
        "The Basic plan is priced at $10.00 per month.",
        "I'm sorry, but gift cards can't be returned.",
        "No, gift cards cannot be returned.",
        "Shipping is free for orders above $1000.",
        "Acme employs 2,500,000 people.",
        "Dr. Maria Lopez founded Acme.",
        "Berlin is the capital of Germany.",
        "Their data is kept for 1 year.",
        "Refunds are available within 30 days, and gift cards cannot be returned.",
        "Exchanges are available within 14 days and the Pro plan costs $25.",
        "The Pro plan costs $25 and the Basic plan costs $10.",
        "30 days.",
    ],
)
def test_a_restatement_is_supported(answer):
    assert list_verdicts(answer) == ["supported"]


@pytest.mark.parametrize(
    "answer",
    [
        "Refunds are available within 60 days of purchase.",
        "Refunds are available within 14 days of purchase.",
        "Refunds are available within 14 days.",
        "Refunds are available within 30 weeks of purchase.",
        "Refunds are not available within 30 days of purchase.",
        "Refunds are unavailable within 30 days of purchase.",
        "The Basic plan costs $25 per month.",
        "The Basic plan costs $25 and the Pro plan costs $10.",
        "The Basic plan costs €10 per month.",
        "Gift cards can be returned.",
        "Shipping is free for orders below $1,000.",
        "Acme was founded by Dr. Maria Lopez in Madrid.",
        "Acme employs 2.5 billion people.",
        "Berlin is the capital of France.",
        "Their data is kept for two years.",
        "Refunds are available within 90 days of purchase, is that all right?",
    ],
)
def test_a_changed_number_name_or_negation_is_contradicted(answer):
    assert list_verdicts(answer) == ["contradicted"]


@pytest.mark.parametrize(
    "answer",
    [
        "Penguins migrate across Antarctica.",
        "Acme was founded by Dr. Maria Lopez in Lisbon in 1999.",
        "Acme was founded by Dr. Maria Lopez in Lisbon with Siemens.",
        "Refunds are available within 30 days of purchase, with a restocking fee.",
        "Refunds are available within 30 days, and gift cards can be returned.",
        "The Enterprise plan costs $25 per month.",
        "I founded Acme in Lisbon.",
        "I don't know for sure, but penguins migrate.",
    ],
)
def test_an_addition_does_not_pass(answer):
    assert score_claims(verify_claims(answer, POLICY_CHUNKS)) < 80


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "Hello! Thanks for asking. Is there anything else I can help with?",
        "Could you tell me your order number?",
        "I hope this helps! Let me know if you have any other questions.",
        "I'm sorry, I don't have information about warranties.",
        "The provided context does not mention warranties.",
        "Here are the details:",
        "¿En qué puedo ayudarle?",
    ],
)
def test_conversational_text_has_no_claims(answer):
    assert verify_claims(answer, POLICY_CHUNKS) == []


def test_claims_point_into_the_answer_and_the_context():
    answer = "Hi! 😀\n1. Exchanges are available within 14 days.\n2. Penguins migrate."

    exchange, penguins = verify_claims(answer, POLICY_CHUNKS)

    assert answer[exchange["start"] : exchange["end"]] == "Exchanges are available within 14 days."
    evidence = POLICY_CHUNKS[exchange["chunk"]][
        exchange["evidence_start"] : exchange["evidence_end"]
    ]
    assert evidence == "Exchanges are available within 14 days."
    assert (penguins["text"], penguins["chunk"]) == ("Penguins migrate.", None)
    assert score_claims([exchange, penguins]) == 60


def test_scattered_words_do_not_support_a_claim():
    facts = [
        "The museum has a café.",
        "Tickets are printed.",
        "Sundays are quiet.",
        "Wifi is free.",
    ]
    filler = " ".join(f"Room {number} holds paintings." for number in range(5))

    assert list_verdicts("Museum tickets are free on Sundays.", facts) == ["unsupported"]
    assert list_verdicts("Museum tickets are free on Sundays.", [f" {filler} ".join(facts)]) == [
        "unsupported"
    ]


def test_matching_chunk_is_found_among_thousands_of_similar_chunks():
    chunks = [f"Model {n} weighs {n % 90 + 5} kg and ships from Oslo." for n in range(100, 3100)]

    correct, incorrect = verify_claims("Model 2900 weighs 25 kg. Model 2900 weighs 26 kg.", chunks)

    assert (correct["verdict"], correct["chunk"]) == ("supported", 2800)
    assert (incorrect["verdict"], incorrect["chunk"]) == ("contradicted", 2800)


def test_heading_supplies_subject_of_following_sentences():
    chunk = "# Falcon Router\nIt is small. It is black. It is quiet. The warranty lasts two years."

    assert list_verdicts("The Falcon Router warranty lasts two years.", [chunk]) == ["supported"]


@pytest.mark.parametrize(
    ("context", "same", "changed", "unrelated"),
    [
        (
            "Die Rückerstattung ist innerhalb von 30 Tagen möglich. Der Versand kostet 4,90 €.",
            "Eine Rückerstattung ist innerhalb von 30 Tagen möglich.",
            "Die Rückerstattung ist innerhalb von 30 Tagen nicht möglich.",
            "Pinguine leben in der Antarktis.",
        ),
        (
            "Los reembolsos están disponibles durante 30 días.",
            "El reembolso está disponible durante 30 días.",
            "Los reembolsos están disponibles durante 90 días.",
            "Los pingüinos viven en el hielo.",
        ),
        (
            "Возврат товара возможен в течение 30 дней.",
            "Возврат товаров возможен в течение 30 дней.",
            "Возврат товара не возможен в течение 30 дней.",
            "Пингвины живут на льду.",
        ),
        (
            "购买后30天内可以申请退款。运费由买家承担。",
            "30天内可以申请退款。",
            "购买后60天内可以申请退款。",
            "企鹅生活在南极。",
        ),
        (
            "खरीद के 30 दिनों के भीतर धनवापसी उपलब्ध है।",
            "30 दिनों के भीतर धनवापसी उपलब्ध है।",
            "खरीद के 60 दिनों के भीतर धनवापसी उपलब्ध है।",
            "पेंगुइन बर्फ पर रहते हैं।",
        ),
    ],
)
def test_verdicts_in_other_languages(context, same, changed, unrelated):
    actual_verdicts = list_verdicts(f"{same} {changed} {unrelated}", [context])

    assert actual_verdicts == ["supported", "contradicted", "unsupported"]


FRAGMENTS = (
    "not no and I Paris cost 30 1,5 $ % two one days , . ? : \n 退款 ٣ ² é - [1] before after"
)
TEXT = st.lists(st.sampled_from(FRAGMENTS.split(" ")) | st.text(max_size=4)).map(" ".join)


@given(TEXT, st.lists(TEXT, max_size=3))
def test_spans_are_in_range_and_in_order(answer, chunks):
    previous_end = 0
    for claim in verify_claims(answer, chunks):
        assert previous_end <= claim["start"] < claim["end"]
        assert claim["text"] == answer[claim["start"] : claim["end"]]
        assert 0 <= claim["confidence"] <= 1
        previous_end = claim["end"]
        if claim["chunk"] is None:
            assert claim["verdict"] == "unsupported"
        else:
            assert 0 <= claim["evidence_start"] < claim["evidence_end"]
            assert claim["evidence_end"] <= len(chunks[claim["chunk"]])


@given(TEXT)
def test_a_text_supports_itself(text):
    assert set(list_verdicts(text, [text])) <= {"supported"}


SHOP_CHUNKS = [
    "| Plan | Price | Seats |\n|---|---|---|\n| Starter | $19 | 3 |\n| Team | $49 | 10 |",
    "The store is open Monday to Friday. It is closed on Sundays. Write to help@example.com.",
    "The tower was completed in 1889 and is 330 metres tall.",
]


@pytest.mark.parametrize(
    ("correct", "incorrect"),
    [
        ("The Team plan costs $49 and has 10 seats.", "The Team plan costs $19."),
        ("The Starter plan has 3 seats.", "The Starter plan has 10 seats."),
        ("The store is closed on Sundays.", "The store is open on Sundays."),
        ("Write to help@example.com.", "Write to sales@example.com."),
        ("The tower is 330 m tall.", "The tower is 1889 metres tall."),
        ("It is open on Friday.", "It is free."),
    ],
)
def test_misattributed_terms_do_not_pass(correct, incorrect):
    assert list_verdicts(correct, SHOP_CHUNKS) == ["supported"]
    assert score_claims(verify_claims(incorrect, SHOP_CHUNKS)) <= 20
