import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stdnum import luhn

from engine.core.text import format_quoted
from engine.detectors.pii import find_pii, mask_pii, mask_quoted_pii, remove_overlaps

VISA = "4111111111111111"
SPACED_VISA = "4111 1111 1111 1111"


def list_matches(text):
    return [(kind, text[start:end]) for kind, start, end in find_pii(text)]


def append_luhn_digit(digits):
    return digits + luhn.calc_check_digit(digits)


def parse_marked_example(kind, example):
    """Return `example` without its «markers», and the expected matches that they delimit."""
    values = [part.split("»")[0] for part in example.split("«")[1:]]
    return example.replace("«", "").replace("»", ""), [(kind, value) for value in values]


@pytest.mark.parametrize(
    "example",
    [
        f"«{VISA}»",
        f"It is «{SPACED_VISA}».",
        "Use «5555-5555-5555-4444» or «3782 822463 10005».",
        "Try «4242 4242 4242 4242», «4000 0000 0000 0002» and «5105 1051 0510 5100».",
        f"«{SPACED_VISA}» 12/29 123",
        f"«{SPACED_VISA}» 123",
        f"«{SPACED_VISA}» 7 times",
        f"«{SPACED_VISA}» «5555 5555 5555 4444»",
        f"Order 48213 was paid with «{VISA}».",
        f"The card for your order is «{VISA}».",
        f"The number on your account is «{VISA}».",
        f"For your reference: «{SPACED_VISA}»",
        f"Your card ID is 7, and its number is «{VISA}».",
        f'{{"order": 7, "cardNumber": "«{VISA}»"}}',
        f'{{"text": "Here:\\n«{VISA}»"}}',
        f"card_number=«{VISA}»",
        f"7,«{VISA}»,12/29",
        f"| Ann | **«{VISA}»** |",
        f"- «{VISA}»\n- «378282246310005»",
        f"1 - «{VISA}»",
        f"Answer: «{SPACED_VISA}»",
        f"😀卡号是«{VISA}»。",
        "«４１１１１１１１１１１１１１１１»",
        "«4111\u00a01111\u00a01111\u00a01111»",
        "«4111‑1111‑1111‑1111»",
        f"Her card no. «{append_luhn_digit('50381234567')}» was stolen.",
        f"«{append_luhn_digit('412345678901')}» is my credit card.",
        f"«{append_luhn_digit('412345678901234567')}», exp. 12/29",
    ],
)
def test_card_numbers_are_detected(example):
    text, expected = parse_marked_example("card", example)
    assert list_matches(text) == expected


@pytest.mark.parametrize(
    "example",
    [
        "«536-22-8104»",
        "His SSN is «536228104».",
        "Social Security number: «536 22 8104»",
        "The SSN on your order is «536-22-8104».",
        "The SSN that we hold for Ann: «536228104»",
        "Tax ID «536-22-8104»",
        "SSN-«536-22-8104»",
        "Ann,«536-22-8104»,Ohio",
        "«536 22 8104» is her social security number.",
    ],
)
def test_ssns_are_detected(example):
    text, expected = parse_marked_example("ssn", example)
    assert list_matches(text) == expected


@pytest.mark.parametrize(
    "example",
    [
        "«415-555-0132», «(415) 555-0133» or «1-800-555-0134».",
        "Try «415.555.0132» («+1 415 555 0133»).",
        "It is «+44 (0)20 7946 0958».",
        "«+14155550132»",
        "«020 7946 0958» or «01 99 00 12 34»",
        "Phone:\n«555 0132»",
        "Call «555-0132» today.",
        "You can reach them on «4155550132».",
        "The phone number for your order is «4155550132».",
        "«88 123 456» (mobile)",
        "«415-555-0132 ext. 12»",
        "Springfield 94016 «415-555-0132» 24 hours a day",
        "«415-555-0132» «415-555-0133» «415-555-0134» «415-555-0135»",
        "«+44 20 7946 0958» 24 hours a day",
        "«415-555-0132»/«415-555-0133»",
        "«415-555-0132»,«415-555-0133»",
        "«415-555-0132»: sales",
    ],
)
def test_phone_numbers_are_detected(example):
    text, expected = parse_marked_example("phone", example)
    assert list_matches(text) == expected


@pytest.mark.parametrize(
    "example",
    [
        "Write to «ann.o'neil+tag@mail.example.co.uk».",
        "<«a@example.com»>, '«b@example.com»'",
        "[mail](mailto:«josé@example.es»)",
        "请联系«ann@example.com»获取",
        '"To:\\n«ann@example.com»"',
        "Wait...«ann@example.com»",
        "«4155550132@example.com»",
    ],
)
def test_email_addresses_are_detected(example):
    text, expected = parse_marked_example("email", example)
    assert list_matches(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "4111111111111112",
        f"The ratio is 0.{VISA}, or .{VISA}, or 0,{VISA}.",
        f"It weighs {VISA}.25",
        f"Your card was charged at {append_luhn_digit('170000000000')}.",
        f"Saved {append_luhn_digit('170000000000000')} and {append_luhn_digit('2024011512304')}.",
        "2024-01-15 12:30:45, 15.01.2024, 2024-01-15T12:30:45.123456789Z",
        f"Order {VISA} has shipped.",
        f"Your order number is {SPACED_VISA}.",
        f"Order #{VISA}",
        f"{VISA} is your order number.",
        f"Your order, {VISA}, has shipped.",
        f"**Order ID:** `{VISA}`",
        f"We charged your card for order {VISA}.",
        f"The tracking number for your card is {VISA}.",
        f"The tracking number for your new laptop is {VISA}.",
        f"Invoice no. {VISA}",
        f"Your order (#{VISA}) has shipped.",
        f"Invoices: {VISA}, 5555555555554444, 4242424242424242, 4012888888881881, {VISA}",
        f'{{"card": "visa", "transaction_id": "{VISA}"}}',
        f"ORD-{VISA} and https://example.com/status/{VISA}",
        f"9400 {SPACED_VISA} 22",
        f"DE89 {SPACED_VISA} 00",
        "41111111-1111-1111-1111-411111111117 and 550e8400-4111-1111-1111-111111111111",
        f"a3f{VISA}bc and 0x{VISA}",
        f"ISBN {append_luhn_digit('978030640615')}, 978-0-306-40615-7 and 0-306-40615-2",
        f"The device is {append_luhn_digit('35209900176148')}.",
        "0000000000000000, card 8888 8888 8888 8888, 111-11-1111, 000-00-0000",
        "4 1 1 1 1 1 1 1 1 1 1 1 1 1 1 1 and 41 11 11 11 11 11 11 11",
        "4000 4500 5000 5900",
        "2021 2022 2023 2024",
        f"2 * {VISA} = 8222222222222222",
        f"8222222222222222 / 2 = {VISA}",
        f"The sum of the two is {VISA}.",
        f"550e8400-e29b-41d4-a7cc-{append_luhn_digit('50381234567')}",
        f"It costs ${VISA}, or takes {VISA} bytes.",
        "536-22-8104=-7590 and <<900-50-1000>>",
        "Part number 536-22-8104 and A-536-22-8104 and 536-22-8104-7",
        "000-12-3456, 666-12-3456, 536-00-8104, 536228104, 536 22 8104",
        "Order 415-555-0132",
        "Your account number is 4155550132.",
        "192.168.100.200, version 10.15.7.1234, 1999-2004, 1,234,567, 1 000 000, +1000000",
        "Call on 2024-01-15.",
        "The number is 1048576.",
        "logo@2x.png, git@example.com:team/app.git, lodash@4.17.21, @ann",
    ],
)
def test_look_alikes_are_not_findings(text):
    assert list_matches(text) == []


@given(st.from_regex(r"(4[0-9]|5[1-5])[0-9]{13}", fullmatch=True).map(append_luhn_digit))
def test_preceding_label_determines_kind(number):
    if len(set(number)) > 1:
        assert list_matches(f"Card {number}") == [("card", number)]
    assert list_matches(f"Order {number}, ratio 0.{number}, hash f{number}") == []


FRAGMENTS = [
    VISA,
    SPACED_VISA,
    "536-22-8104",
    "415-555-0132",
    "a@b.co",
    "card",
    "call",
    *" -.+(@…0٣\n",
]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join))
def test_findings_are_ordered_disjoint_and_masked(text):
    previous_end = 0
    for _, start, end in find_pii(text):
        assert previous_end <= start < end <= len(text)
        previous_end = end
    assert (mask_pii(text) != text) >= bool(previous_end)


def test_masking_names_the_kind_and_keeps_the_rest():
    text = f"Order 48213: {SPACED_VISA}, 536-22-8104, ann@example.com, 415-555-0132."

    assert mask_pii(text) == "Order 48213: [card], [ssn], [email], [phone]."


@pytest.mark.parametrize("value", [VISA, SPACED_VISA, "536-22-8104", "+1 (415) 555-0132"])
def test_truncated_number_shows_at_most_four_digits(value):
    for cut in range(1, len(value)):
        for reason in (
            f"Got {format_quoted('It is ' + value, 7 + cut)}.",
            f'Got "…{value[cut:]} ok".',
        ):
            assert sum(map(str.isdigit, mask_pii(reason))) <= 4, reason


def test_truncated_email_address_is_masked():
    assert mask_pii('Got "To ann.lee@exam…".') == 'Got "To [email]…".'


def test_a_card_cited_without_its_label_is_masked():
    assert mask_pii(f"Found {append_luhn_digit('50381234567')}.") == "Found [card]."


def test_ordinary_text_loads_no_library():
    code = (
        "import sys; from engine.detectors.pii import find_pii;"
        "find_pii('Order 48213 ships on 2024-01-15, at 1700000000000.');"
        "print({'phonenumbers', 'stdnum'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "example",
    [
        f"Ваш ID найден, оплата прошла картой «{SPACED_VISA}».",
        f"Order 已发货，付款用的是«{VISA}»。",
        f"您的订单号是{VISA}。",
        f"注文番号は{VISA}です。",
        f"주문번호는 {VISA}입니다.",
        f"Номер заказа: {VISA}",
        f"رقم الطلب هو {VISA}",
    ],
)
def test_words_of_other_scripts_are_read_before_a_number(example):
    text, expected = parse_marked_example("card", example)

    assert list_matches(text) == expected


@given(st.lists(st.integers(0, 150), min_size=1, max_size=4))
def test_numbers_are_matched_completely_at_any_distance(gaps):
    phone = "+1 (415) 555-0132 ext. 123456"
    text = "".join(f"{'z' * gap}; {phone}; {'z' * gap}; {SPACED_VISA};" for gap in gaps)

    assert list_matches(text) == [("phone", phone), ("card", SPACED_VISA)] * len(gaps)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_table_headings_label_their_columns(newline):
    rows = [
        "| Order number | SSN | ID | Note |",
        "|---|:--|---|---|",
        f"| {VISA} | 536228104 | 536-22-8104 | {VISA} |",
        f"| **{VISA}** | | | |",
        f"| card {VISA} | | | |",
        "",
        f"| {VISA} |",
    ]

    assert list_matches(newline.join(rows)) == [
        ("ssn", "536228104"),
        ("ssn", "536-22-8104"),
        *[("card", VISA)] * 3,
    ]


@pytest.mark.parametrize(
    ("text", "kinds"),
    [
        ("请拨打13912345678联系我们。", ["phone"]),
        ("請致電：0912345678", ["phone"]),
        ("联系方式是13912345678", ["phone"]),
        ("13912345678是我的手机号。", ["phone"]),
        ("連絡先は０９０１２３４５６７８です。", ["phone"]),
        ("09012345678までお電話ください。", ["phone"]),
        ("연락처는 01012345678입니다.", ["phone"]),
        ("Llame al 612345678.", ["phone"]),
        ("他的社会安全号码536228104已登记。", ["ssn"]),
        ("社會安全號碼為536 22 8104", ["ssn"]),
        ("社会保障番号は536228104です。", ["ssn"]),
        ("536228104是他的社会安全号码。", ["ssn"]),
        ("您的订单号是13912345678。", []),
        ("13912345678是您的订单号，请电话联系。", []),
        ("请联系客服，订单13912345678。", []),
        ("该市人口为13912345人。", []),
    ],
)
def test_labels_in_other_languages(text, kinds):
    assert [kind for kind, _, _ in find_pii(text)] == kinds


@pytest.mark.parametrize(
    ("source", "reason", "expected"),
    [
        ("Your SSN is 536228104", "Expected 42, found 536228104.", "Expected 42, found [ssn]."),
        ("SSN: ５３６２２８１０４", "Found 536,228,104.", "Found [ssn]."),
        ("Call +1 415 555 0132", 'Matched "4155550132".', 'Matched "[phone]".'),
        ("The total is 536228104", "Found 536228104.", "Found 536228104."),
    ],
)
def test_a_number_quoted_without_its_label_is_masked(source, reason, expected):
    assert mask_quoted_pii(reason, [source]) == expected


def test_critical_match_replaces_overlapping_warning():
    assert remove_overlaps([("phone", 0, 12), ("card", 3, 19), ("email", 5, 9)]) == [
        ("card", 3, 19)
    ]


def test_domain_after_ellipsis_is_masked():
    assert mask_pii("Found …@example.com") == "Found …[email]"
