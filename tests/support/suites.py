"""Helpers that store suites and submit forms as a browser does."""

import re
from html.parser import HTMLParser

import orjson
from django.urls import reverse
from pyroaring import BitMap

from engine.plan import Plan
from suites.case_sets import iter_case_batches, store_case_set
from suites.files.loader import spool_cases
from suites.files.spool import Row
from suites.models import Suite
from suites.services.base import dump_plan

XSS_MARKUP = '</textarea>"><script>alert(1)</script><img src=x>'
MODEL_TARGET = {"model": "openai/small"}


def create_stored_suite(*cases, name="suite", **plan):
    """Store a suite as running its file would. A str case is used as both ID and input."""
    plan = Plan.model_validate(plan)
    rows = (Row({"id": case, "input": case} if isinstance(case, str) else case) for case in cases)
    with spool_cases(rows, plan) as spool:
        case_set = store_case_set(batches=spool.iter_batches(), digest=spool.digest)
    return Suite.objects.create(name=name, plan=dump_plan(plan), case_set=case_set)


def build_suite_url(name, suite, *args, **query):
    return reverse(f"suites:{name}", args=[suite.pk, *args], query=query)


def get_stored_cases(suite):
    suite.refresh_from_db()
    bodies = suite.case_set.cases.order_by("position").values_list("body", flat=True)
    return [orjson.loads(body) for body in bodies]


def get_stored_case_ids(suite):
    return [case["id"] for case in get_stored_cases(suite)]


def get_label_positions(case_set):
    positions_by_label = {}
    for row in case_set.labels.all():
        positions_by_label.setdefault((row.key, row.value), set()).update(
            BitMap.deserialize(bytes(row.positions))
        )
    return positions_by_label


def assert_case_set_consistent(suite):
    """Assert contiguous positions, a correct count, and labels equal to those of a rebuilt set."""
    suite.refresh_from_db()
    case_set = suite.case_set
    assert sorted(case_set.cases.values_list("position", flat=True)) == list(range(case_set.count))
    rebuilt_set = store_case_set(batches=iter_case_batches(case_set))
    assert get_label_positions(case_set) == get_label_positions(rebuilt_set)
    rebuilt_set.delete()


class _FormDataParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.data, self._textarea, self._select = {}, None, None
        self._option_is_text = False

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        name, value = attrs.get("name"), attrs.get("value")
        if tag == "input" and attrs.get("type") in ("checkbox", "radio"):
            if "checked" in attrs:
                self.data.setdefault(name, []).append(value or "on")
        elif tag == "input" and name and attrs.get("type") != "file":
            self.data[name] = re.sub(r"[\r\n]", "", value or "")
        elif tag == "textarea":
            self._textarea, self.data[name] = name, ""
        elif tag == "select":
            self._select = name
        elif tag == "option" and ("selected" in attrs or self._select not in self.data):
            self.data[self._select] = value
            self._option_is_text = value is None

    def handle_data(self, data):
        if self._option_is_text:
            self.data[self._select], self._option_is_text = data, False
        elif self._textarea:
            self.data[self._textarea] += data

    def handle_endtag(self, tag):
        if tag == "textarea":
            text = re.sub(r"\r\n?", "\n", self.data[self._textarea]).removeprefix("\n")
            self.data[self._textarea], self._textarea = text.replace("\n", "\r\n"), None


def parse_form_data(html):
    """Return the data that a browser would submit for the unmodified form."""
    parser = _FormDataParser()
    parser.feed(html if isinstance(html, str) else html.text)
    return parser.data


def submit_form(client, form_url, changes=(), **extra_fields):
    """Load a form, apply `changes` and submit it. A None value clears a checkbox."""
    data = parse_form_data(client.get(form_url)) | dict(changes) | extra_fields
    data = {name: value for name, value in data.items() if value is not None}
    return client.post(form_url, data, follow=True)
