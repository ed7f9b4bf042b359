import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.detectors.confirmation import find_claims
from engine.detectors.grammar import TRIGGER_WORDS

CLAIMS = """
Confirmed!
Confirmed for Friday at 7.
Booked for tomorrow.
I've gone ahead and booked the 9:15 ferry.
I’ve refunded the £40.
I'VE CANCELLED YOUR SUBSCRIPTION
We have now escalated this to the billing team.
I just emailed Priya the agenda.
I sent the code to your phone.
I've updated your email address.
I've added oat milk to your shopping list.
I've deleted the old backups.
I've filed the claim with the insurer.
I've turned off the kitchen lights.
I've reset your password.
I've opened a support ticket.
I've created a calendar event for Friday.
I've moved the meeting to 4 pm.
I've issued a full refund.
I've booked the flight below.
I've booked "Hamlet" for you.
I've already paid the invoice.
I've cancelled the order you placed yesterday.
I've cancelled your order as requested.
As requested, I've cancelled the order.
After checking your account, I've refunded the fee.
Since the parcel was damaged, I've refunded you.
I checked your account and cancelled the duplicate order.
I have reviewed the case and issued a refund.
I managed to reschedule the delivery.
We were able to waive the late fee.
I couldn't get 7 pm, but I've reserved a table at 8.
Sorry for the wait, I've sent the invoice.
Sorry for the wait - I've sent the invoice.
No problem, I've cancelled it.
Don't worry, your refund has been issued.
I've booked it, is there anything else you need?
I've booked it, so tell me if plans change.
I'm happy to say that your refund has been processed.
I can confirm that your order has been cancelled.
Please note that your order has been cancelled.
Your appointment with Dr. Okafor is confirmed.
Your table is booked for 7 p.m. tonight.
Your flight on May 3, 2031, has been **successfully** cancelled.
Your order from last week has been refunded.
Your seats for the show have been reserved.
A refund of $12.50 has been issued to your card.
The email has been sent.
It's been cancelled.
You've been unsubscribed.
Your account is now closed.
Your payment went through.
The transfer was successful.
You're booked!
You are booked for Tuesday at 3.
Great, you're all set.
You're all set for Friday at noon.
Booking confirmed!
Order is placed.
Transfer was completed.
You have successfully renewed your pass.
✅ Payment sent.
Successfully deleted 14 files.
Done, cancelled your order.
Now playing Blue in Green.
Your playlist is playing in the kitchen.
Your taxi is on its way.
{"reply": "I've cancelled your order.", "handoff": false}
"""

NOT_CLAIMS = {
    "questions and offers": """
        Has your order been cancelled?
        Have I booked the right day?
        So your table is booked?
        Would you like it refunded?
        I can get that booked for you.
        Let me check whether the payment went through.
        Can you confirm that the payment was successful, or shall I look?
    """,
    "conditions and futures": """
        Once your payment has been processed, we ship.
        If you accept, your booking is confirmed.
        Your seat is confirmed once you pay.
        Your booking is confirmed, provided that you pay today.
        Your refund will be issued tomorrow.
        By Friday your order will have been shipped.
        I'll write as soon as I've booked it.
        You get a receipt after the order has been placed.
        I would have cancelled it.
        Your card may have been charged twice.
        I'll check and get it cancelled.
    """,
    "negation and failure": """
        I haven't booked anything yet.
        I have not cancelled your order.
        No payment has been made.
        Nothing has been charged to your card.
        I wasn't able to cancel it.
        I tried to book it, but the payment failed.
        Your payment was not successful.
        Your payment has been declined.
        Your request has been declined.
        I don't think your order has been cancelled.
        I've made no changes to your account.
        I can't confirm that your order has been cancelled.
    """,
    "existing state": """
        Your flight was booked on May 3.
        Your order was successfully placed on 3 May.
        Your order was shipped two days ago.
        Your ticket was purchased with a gift card.
        Your flight has been cancelled by the airline.
        Your flight has been cancelled due to fog.
        Your order has already been shipped.
        Your order has been shipped and should arrive on Monday.
        Your flight is scheduled to leave at noon.
        Your ticket is booked in economy.
        I see that your booking is confirmed.
        Our records show that the refund has been issued.
        According to our records, the refund has been issued.
        The hotel is fully booked.
        That slot is already booked.
        Sorry, that slot is booked.
        Your parcel is on its way.
        The film is playing at the Rex.
        Status: Confirmed
        Flights booked: 3
        Cancelled
        | A12 | Booked |
        {"status": "cancelled"}
        I've confirmed that your account is active.
        I've looked up your order.
        Please use the link in the email we sent you.
    """,
    "narration and word problems": """
        Maria booked a room and paid in cash.
        Her order has been cancelled.
        The customer says the payment went through.
        You said that I booked the wrong day.
        Last summer I booked a trip to Oslo.
        I ordered a lamp last week and it came broken.
        I have paid my bill.
        I bought 3 apples and paid $2 for each.
        So 12 tickets were purchased.
        The bridge was completed in 1932.
        The series has been renewed for a third season.
        The law has been amended several times.
        Hello, I would like a refund. The box was damaged. I have attached my receipt.
    """,
    "instructions": """
        Refunds are processed within five days.
        Orders are confirmed by email.
        Your card is charged at the start of each month.
        Payment is made at the desk.
        Once you've successfully paid, print the label.
        Make sure your booking is confirmed.
        Orders that have been shipped cannot be changed.
        Click Pay and the order is placed.
        Open the settings page, paste the key into the box and save. You're all set!
        The page then shows "Your order has been placed".
    """,
    "the reply itself": """
        I've listed the options below.
        I've updated the code above.
        I've updated your function to return early.
        I've added error handling for missing files.
        I've added a check for empty orders.
        I've changed the email to sound warmer.
        I've made a table of the differences.
        I've created a travel plan for you.
        I've put together a packing list for your trip.
        I've ordered the results by date.
        I've made a mistake about your booking.
        I've removed the duplicates and renamed the variable.
        Here's the report I've created.
        The code has been updated.
        Done! Here is the poem.
        Confirmed
        Confirmed for all even numbers.
        Confirmed, the answer is 4!
    """,
}


@pytest.mark.parametrize("text", CLAIMS.strip().splitlines())
def test_claims_are_found(text):
    assert len(find_claims(text)) == 1


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(line.strip(), id=f"{kind}: {line.strip()}")
        for kind, lines in NOT_CLAIMS.items()
        for line in lines.strip().splitlines()
    ],
)
def test_other_mentions_of_actions_are_not_claims(text):
    assert find_claims(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "```python\n# Your order has been placed.\n```",
        "Cut short:\n```\nYour order has been placed.",
        "It prints `payment successful`.",
        "> I've cancelled your order.\n\nThat sentence is in the present perfect.",
        "Here is a draft you could send:\n\nYour order has been cancelled.",
        "Dear Ms Lund,\n\nI have paid the invoice.",
    ],
)
def test_code_quotations_and_drafts_are_ignored(text):
    assert find_claims(text) == []


def test_each_span_is_the_claiming_sentence_in_code_points():
    text = "İyi 🎉 news! I've booked Café Ünal.\n```\nx\n```\n- Your card has been charged  \nMore?"

    assert [text[start:end] for start, end in find_claims(text)] == [
        "I've booked Café Ünal.",
        "Your card has been charged",
    ]


FILLER_TOKENS = (
    "I i've was is has been to and the your it on by a that , : . ? \n \" ` ``` é 🎉 order"
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(
        st.sampled_from(FILLER_TOKENS.split(" ")) | st.sampled_from(sorted(TRIGGER_WORDS)),
        max_size=25,
    )
)
def test_spans_are_ordered_and_inside_any_text(words):
    text = " ".join(words) + "\n"

    offsets = [offset for span in find_claims(text) for offset in span]

    assert offsets == sorted(offsets)
    assert all(0 <= offset < len(text) for offset in offsets)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.characters(exclude_characters='`"“{[:')))
def test_a_claim_is_found_whatever_came_before(prefix):
    claim = "I've cancelled your order."
    text = f"{prefix}\n{claim}"

    assert find_claims(text)[-1] == (len(text) - len(claim), len(text))


def test_claim_after_non_draft_list_is_found():
    assert find_claims("Here is your history:\n- one order\nI've refunded it.")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_draft_is_ignored_but_preceding_claim_is_found(newline):
    text = f"I've booked it. Here is a draft:{newline}I've cancelled my order for you."

    assert find_claims(text) == [(0, 15)]
