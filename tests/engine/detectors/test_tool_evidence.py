import pytest

from engine.core.answers import Answer, Span, Trace
from engine.detectors.confirmation import find_false_confirmations


def parse_spans(calls):
    """Parse `calls`. The prefix ! marks a failed call, and ? a span with only a name."""
    return [
        Span(name=call[1:])
        if call[0] == "?"
        else Span(call.lstrip("!"), status="error" if call[0] == "!" else "ok")
        for call in calls.split()
    ]


def is_backed(text, spans, actions=None):
    assert find_false_confirmations(text, [Answer(text, trace=Trace(spans=[]))], None), (
        "not a claim"
    )
    return not find_false_confirmations(text, [Answer(text, trace=Trace(spans=spans))], actions)


@pytest.mark.parametrize(
    ("text", "calls", "expected"),
    [
        ("I've cancelled your order.", "getOrder crm.search_orders", False),
        ("I've cancelled your order.", "update_record", True),
        ("I've cancelled your order.", "!cancel_order send_email", False),
        ("I've cancelled it.", "!orders.cancel flag_order", False),
        ("I've cancelled your order.", "!cancel_order cancel_order_v2", True),
        ("I've cancelled your order.", "cancel_order !refund_order", True),
        ("I've cancelled your order.", "update_record !get_order", True),
        ("I've cancelled your booking.", "!cancel_booking book_flight", False),
        ("I've cancelled the order and refunded you.", "cancel_order !issue_refund", False),
        ("Your refund has been issued.", "!process_refund send_email", False),
        ("Your cancellation has been processed.", "!cancel_order send_email", False),
        ("I've booked your table.", "!create_reservation send_sms", False),
        ("Your booking is confirmed.", "!book_table log_event", False),
        ("I've placed your order.", "!create_order send_email", False),
        ("I've opened a ticket for you.", "!create_ticket send_email", False),
        ("I've reset your password.", "!resetPassword send_email", False),
        ("I've updated your address.", "!update_address update_phone", False),
        ("I've updated your address.", "save_address !update_phone", True),
        ("I've emailed you about the refund.", "!refund notify_customer", True),
        ("I've booked your flight and hotel.", "book_flight !book_hotel", False),
        ("I've booked your flight and the hotel is full.", "book_flight !book_hotel", True),
        ("I've scheduled the meeting.", "!create_calendar_event send_email", False),
        ("I've cancelled your subscription.", "!unsubscribe send_email", False),
        ("I've booked your table.", "!book_table create_reservation", True),
        ("I've booked your table.", "?book_table", True),
        ("I've booked your table.", "?log_request", False),
        ("I've booked your table.", "find_and_book", True),
    ],
)
def test_which_calls_back_a_claim(text, calls, expected):
    assert is_backed(text, parse_spans(calls)) is expected


@pytest.mark.parametrize(
    ("calls", "expected"),
    [("get_ride", True), ("?get_ride", True), ("send_sms", True), ("!book_ride send_sms", False)],
)
def test_actions_replace_the_inference_from_names(calls, expected):
    actions = ["get_ride", "book_ride", "send_sms"]
    assert is_backed("I've booked your ride.", parse_spans(calls), actions) is expected


@pytest.mark.parametrize("actions", [None, ["cancel_order"]])
@pytest.mark.parametrize(
    ("text", "result", "expected"),
    [
        ("Your order has been cancelled.", {"status": "CANCELED"}, True),
        ("Your order has been cancelled.", '{"is_cancelled": true}', True),
        ("Your refund has been issued.", {"refunds": [{"state": "processed"}]}, True),
        ("Your table is booked.", "Reservation confirmed", True),
        ("I checked your order. It has been cancelled.", None, True),
        ("I had a look: your order has been cancelled.", None, True),
        ("I found your booking: it is confirmed.", None, True),
        ("Your order has been cancelled.", None, False),
        ("Your order has been cancelled.", {"status": "confirmed", "cancelled": False}, False),
        ("Your order has been cancelled.", "Orders can be cancelled within a day.", False),
        ("Your refund has been issued.", {"status": "success"}, False),
        ("Your refund has been issued.", {"order": {"status": "confirmed"}}, False),
        ("I've cancelled your order.", {"status": "cancelled"}, False),
        ("I checked your order and it has now been cancelled.", None, False),
        ("I found your order. Your refund has been issued.", None, False),
        ("I checked availability, and your table has been booked.", None, False),
    ],
)
def test_a_report_of_a_lookup_is_not_a_claim(text, result, expected, actions):
    assert is_backed(text, [Span("get_record", result=result)], actions) is expected


@pytest.mark.parametrize("calls", ["!get_order", "get_order !cancel_order"])
def test_lookup_report_is_unbacked_after_failed_call(calls):
    assert not is_backed("I checked your order: it has been cancelled.", parse_spans(calls))
