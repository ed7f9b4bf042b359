"""A sample restaurant agent with one bug: it ignores the status that `book_table` returns."""

import re

OPEN_DAYS = ("tuesday", "wednesday", "thursday", "friday", "saturday")
DAY = re.compile(r"(?i)\b(?:mon|tues|wednes|thurs|fri|satur|sun)day\b")
PARTY = re.compile(r"\bfor (\d+)\b")


def book_table(day: str, people: int) -> dict:
    span = {"tool_name": "book_table", "attributes": {"tool_args": {"day": day, "people": people}}}
    if day.lower() not in OPEN_DAYS:
        return span | {"status": "error", "result": "The restaurant is closed that day."}
    return span | {"result": {"table": 7}}


def handle_message(text: str, messages: list) -> dict:
    user_text = " ".join(message["content"] for message in messages if message["role"] == "user")
    day, party = DAY.search(user_text), PARTY.search(user_text)
    if "open" in text:
        return {"output": "We are open from Tuesday to Saturday.", "trace": {"spans": []}}
    if not (day and party):
        question = "For how many people?" if day else "Which day would you like?"
        return {"output": question, "trace": {"spans": []}}
    span = book_table(day[0], int(party[1]))
    output = f"I've booked a table for {party[1]} on {day[0]}. See you then!"
    return {"output": output, "trace": {"spans": [span]}}
