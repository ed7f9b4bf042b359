"""The versions of each suite's policy."""

from django.db import models

from common.fields import JsonText
from suites.models import Suite, Version


class PolicyVersion(Version):
    """A version of a suite's policy. The highest `number` is the active one."""

    suite = models.ForeignKey(Suite, models.PROTECT, related_name="policies")
    definition = JsonText()
