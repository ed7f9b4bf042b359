"""Run suites, check outputs and manage policies, through the `evalworks` command or a server."""

from evalworks.base import Client, EvalworksError
from evalworks.local import Local
from evalworks.reports import AssertionResult, Policy, PolicyResult, Report
from evalworks.server import Server
from evalworks.testing import assert_passes

__all__ = [
    "AssertionResult",
    "Client",
    "EvalworksError",
    "Local",
    "Policy",
    "PolicyResult",
    "Report",
    "Server",
    "assert_passes",
]
