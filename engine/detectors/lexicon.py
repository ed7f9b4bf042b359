"""The English vocabulary of the false-confirmation detector, in lower case."""

from engine.core.text import to_word_set


def _expand_noun_forms(text: str) -> frozenset[str]:
    return frozenset(noun + suffix for noun in text.split() for suffix in ("", "s", "es", "'s"))


# Verbs that have an external effect regardless of their object.
ACTION_VERBS = to_word_set("""
    booked rebooked reserved scheduled rescheduled cancelled canceled ordered reordered bought
    purchased rented paid repaid refunded reimbursed charged billed invoiced credited debited
    deposited wired transferred waived redeemed sent resent emailed texted messaged mailed
    forwarded notified contacted alerted invited dispatched shipped submitted filed escalated
    enrolled subscribed unsubscribed renewed upgraded downgraded activated reactivated deactivated
    unlocked uploaded deployed restarted rebooted voided
""")
# Verbs that also describe writing or reasoning, so they count only with a record as object.
EDIT_VERBS = to_word_set("""
    made placed confirmed completed processed issued applied initiated arranged secured approved
    updated changed modified amended adjusted corrected switched moved extended exchanged replaced
    added created opened raised logged registered requested assigned granted set reset saved
    deleted removed erased cleared archived closed stopped paused resumed suspended terminated
    revoked reversed restored locked blocked unblocked froze frozen enabled disabled turned put
    shared posted published pushed merged committed installed uninstalled renamed signed started
    played queued finalized finalised withdrawn withdrew accepted
""")
# Infinitives after "was able to" or "managed to", mapped to their participles.
INFINITIVES = dict(
    pair.split("/")
    for pair in to_word_set("""
        book/booked rebook/rebooked reserve/reserved schedule/scheduled reschedule/rescheduled
        cancel/cancelled order/ordered buy/bought purchase/purchased rent/rented pay/paid
        refund/refunded transfer/transferred waive/waived send/sent submit/submitted file/filed
        renew/renewed upgrade/upgraded unlock/unlocked make/made place/placed confirm/confirmed
        complete/completed process/processed issue/issued apply/applied secure/secured
        update/updated change/changed move/moved add/added create/created set/set reset/reset
        delete/deleted remove/removed close/closed share/shared play/played
    """)
)
# "Your table is booked" announces a result; "your card is charged" describes a routine.
RESULT_VERBS = to_word_set("""
    booked rebooked reserved confirmed scheduled rescheduled cancelled canceled ordered purchased
    rented made placed set completed complete done successful success
""")
# In the passive voice, these report a tracking status.
TRACKING_VERBS = to_word_set("shipped dispatched")
OUTCOME_WORDS = to_word_set("complete done successful success")
SUCCESS_WORDS = to_word_set("through succeeded")
PLAYBACK_VERBS = to_word_set("playing started begun began")
EN_ROUTE_WORDS = to_word_set("way route coming")

MEDIA_NOUNS = _expand_noun_forms("song track album playlist music movie film video episode podcast")
RIDE_NOUNS = _expand_noun_forms("cab taxi ride driver")
# Entities in an external system, which only a tool can change.
RECORD_NOUNS = (
    MEDIA_NOUNS
    | RIDE_NOUNS
    | _expand_noun_forms("""
        booking reservation appointment visit tour viewing meeting event invite invitation
        calendar reminder alarm timer ticket seat flight trip cabin bag baggage passenger room
        hotel house car vehicle rental spot slot order purchase cart basket item delivery deliveries
        shipment parcel pickup return exchange replacement payment transaction transfer refund
        charge fee bill invoice deposit withdrawal fund money credit voucher certificate coupon
        discount card account profile subscription membership policy insurance password pin
        address location preference setting access permission request claim complaint dispute
        case report cancellation upgrade downgrade registration enrollment renewal submission
        notification confirmation contact record file folder database backup branch repository
        pr deployment server light thermostat door heating
    """)
)
# These can also name parts of a reply: "I've made a table", but "your table is reserved".
AMBIGUOUS_RECORD_NOUNS = _expand_noun_forms("""
    table email message text change update list plan name number detail information data
    application form document issue task user phone package
""")
ENTITY_NOUNS = RECORD_NOUNS | AMBIGUOUS_RECORD_NOUNS
# Words that refer to the reply itself or to its content.
REPLY_CONTENT_WORDS = to_word_set("above below following here") | _expand_noun_forms("""
    code snippet function method class variable parameter argument loop import comment docstring
    script query regex logic handling validation field column example sample template draft
    version answer response explanation summary outline essay letter resume poem story paragraph
    sentence section heading wording tone typo grammar formatting bullet option result step
    suggestion recommendation mistake error assumption calculation equation
""")
# For each verb, words that make it a non-action if they are among the next two.
IDIOMS = {
    "paid": to_word_set("attention tribute"),
    "made": to_word_set("sure note up of from clear"),
    "ordered": to_word_set("list lists by alphabetically chronologically"),
    "reserved": to_word_set("word words keyword keywords judgment judgement right"),
    "booked": to_word_set("solid up out"),
    "confirmed": to_word_set("with from you"),
    "set": to_word_set("out aside"),
    "turned": to_word_set("out into"),
    "placed": to_word_set("you"),
    "put": to_word_set("together"),
}

FIRST_PERSON = to_word_set("i we")
FIRST_PERSON_PERFECT = to_word_set("i've we've ive")
HAVE_FORMS = to_word_set("has have")
PRESENT_BE_FORMS = to_word_set("is are")
PAST_BE_FORMS = to_word_set("was were")
FIRST_PERSON_FORMS = FIRST_PERSON | FIRST_PERSON_PERFECT
AUXILIARIES = HAVE_FORMS | PRESENT_BE_FORMS | PAST_BE_FORMS | to_word_set("do does did")
CONTRACTIONS = to_word_set("it's that's you're they're everything's")
CLAUSE_DELIMITERS = to_word_set(", : and but so")
PRONOUNS = to_word_set("it them that this they those these both everything one")
SECOND_PERSON = to_word_set("you your you're you've yours")
THIRD_PARTY_WORDS = to_word_set("he she his her him their my he's she's someone")
DETERMINERS = to_word_set("the your this that these those both all")
# Words that mark an action as just completed.
RECENCY_ADVERBS = to_word_set("successfully now just")
ADVERBS = RECENCY_ADVERBS | to_word_set("""
    also already all both officially finally indeed actually then therefore immediately promptly
    permanently automatically gone went ahead
""")
INTERJECTIONS = to_word_set("""
    , ok okay great perfect sure yes alright done good news thanks congratulations excellent and so
""")

NEGATIONS = to_word_set("no not never none nothing neither nor cannot unable without zero")
# These make the rest of the sentence conditional or reported.
CONDITIONS = to_word_set("""
    if once when whenever unless until whether suppose supposing assume assuming imagine pretend
    say says said saying mentioned stated told claims example according click tap press
""")
# These make the rest of the clause a premise, a guess, a wish or a lookup result.
HEDGES = to_word_set("""
    after before since because as while although though where why how what which who whose
    ensure ensures ensuring verify check means indicates indicate show shows showing see seems
    appears looks found make think believe hope wish understand maybe perhaps probably
    likely sorry apologize apologise unfortunately will would should could can may might must
    need needs want wants please
""")
# Phrases that contain a condition or hedge word but still assert what follows.
PREAMBLES = ("happy to say", "glad to say", "pleased to say", "can confirm", "please note")
PROVISOS = to_word_set("if once when whenever unless until upon only after provided")
FREQUENCY_WORDS = to_word_set(
    "usually typically normally generally always often every each automatically"
)
PAST_TIME_WORDS = to_word_set("ago yesterday previously originally earlier formerly")
PERIODS = to_word_set("""
    night week weekend month year summer winter spring autumn fall time
    monday tuesday wednesday thursday friday saturday sunday
""")
MONTHS = to_word_set("""
    january february march april may june july august september october november december
    jan feb mar apr jun jul aug sep sept oct nov dec
""")
PREPOSITIONS = to_word_set("to for from of in on at with by about into under as")
