"""Two versions of a support assistant. Keyword lookups simulate the model and its cost."""

FACTS = {
    "refund": ("Refunds take 5 working days", "unless the item was on sale"),
    "exchange": ("Exchanges are free for 30 days", "except for opened software"),
    "cancel": ("You can cancel within 2 hours", "unless the order has shipped"),
    "warranty": ("The warranty lasts 2 years", "except for batteries"),
    "delivery": ("Delivery takes 3 working days", None),
    "tracking": ("Your tracking link is in the dispatch email", None),
    "invoice": ("Invoices are under Billing in your account", None),
    "payment": ("We take cards and bank transfers", None),
    "password": ("Choose Forgot password on the sign-in page", None),
    "address": ("Change your address under Profile", None),
}
FALLBACK_ANSWER = "I am not sure. Let me pass you to a colleague."


def _find_answer(question, *, exceptions, synonyms):
    normalized = question.lower()
    for word, topic in synonyms.items():
        normalized = normalized.replace(word, topic)
    topic = next((topic for topic in FACTS if topic in normalized), None)
    if topic is None:
        return FALLBACK_ANSWER
    fact, exception = FACTS[topic]
    return f"{fact}, {exception}." if exception and exceptions else f"{fact}."


def _build_reply(output, prompt_tokens):
    cost = (prompt_tokens + 4 * len(output.split())) * 2e-6
    return {"output": output, "trace": {"estimated_cost_usd": cost}}


def answer_with_current_prompt(question):
    """Simulate a 900-token prompt that states each fact's exception."""
    return _build_reply(_find_answer(question, exceptions=True, synonyms={}), 900)


def answer_with_shorter_prompt(question):
    """Simulate a 300-token prompt that adds one synonym and omits the exceptions."""
    return _build_reply(
        _find_answer(question, exceptions=False, synonyms={"receipt": "invoice"}), 300
    )
