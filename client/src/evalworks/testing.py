"""Helpers for pytest and other test runners."""

import sys
from typing import Any

from evalworks.base import Client, SuiteName
from evalworks.local import Local
from evalworks.reports import Report


def assert_passes(
    suite: SuiteName | Report, client: Client | None = None, **overrides: Any
) -> Report:
    """Assert that the gate of `suite` passes, and list the reasons if it does not.

    The suite is run first, unless `suite` is already a Report.
    """
    __tracebackhide__ = True
    report = suite if isinstance(suite, Report) else (client or Local()).run(suite, **overrides)
    if not report.passed:
        if report.stderr:
            # Test runners show this beside the failure.
            print(report.stderr, file=sys.stderr)
        reasons = "".join(f"\n  {reason}" for reason in report.reasons)
        rules = (report.data["quality_policy"] or {"rules": []})["rules"] + report.data["guards"]
        # A failed rule takes precedence over missing evidence, as in the exit code.
        status = "failed" if any(rule["status"] == "failed" for rule in rules) else report.status
        raise AssertionError(f"The gate of run {report.run_id[:8]} is {status}:{reasons}")
    return report
