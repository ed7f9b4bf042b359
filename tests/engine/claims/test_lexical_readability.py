import pytest

from tests.support.grading import grade_output

LEXICAL_ASSERTION = {"type": "claim_pipeline", "verifier": "lexical"}
REFUNDS = "The refund window is 30 days."
KOREAN = "구매한 상품은 배송 완료 후 30일 이내에 매장에서 환불이 됩니다."
CZECH = "Zakoupené zboží lze vrátit v každé naší prodejně do třiceti dnů."


@pytest.mark.parametrize(
    ("answer", "context", "status"),
    [
        *((answer, REFUNDS, "unavailable") for answer in (" ", "Yes.", "No.", "👍", "...", "A")),
        ("Yes! Anything else?", REFUNDS, "unavailable"),
        ("Yes, the refund window is 30 days.", REFUNDS, "passed"),
        ("I don't know.", REFUNDS, "passed"),
        ("Sure! What is your order number?", REFUNDS, "passed"),
        (KOREAN, KOREAN, "passed"),
        (KOREAN.replace("환불이", "환불이 안"), KOREAN, "unavailable"),
        (CZECH.replace("lze", "nelze"), CZECH, "unavailable"),
        (CZECH, REFUNDS, "failed"),
        ("El envío es gratuito.", "El envío es gratuito para socios.", "passed"),
        ("30天内可以申请退款。", "购买后30天内可以申请退款。", "passed"),
    ],
)
def test_lexical_verifier_passes_only_readable_answers(answer, context, status):
    assert grade_output(answer, LEXICAL_ASSERTION, case={"context": context}).status == status
