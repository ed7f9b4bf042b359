"""Streams run reports and suite files as downloads."""

from collections.abc import Iterable, Iterator
from typing import IO

import click
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from django.utils.text import slugify

from common.db import read_snapshot
from policies.services import get_active_policy
from runs.models import Run
from runs.plans import apply_server_defaults
from runs.reports.formats import ReportFormat
from runs.reports.report import Report
from runs.results.selectors import open_run_snapshot
from suites.exports import export_suite
from suites.models import Suite

_BLOCK_CHARS = 64 * 1024


def build_report_response(run: Run, report_format: ReportFormat) -> StreamingHttpResponse:
    fragments = _write_snapshot(run, report_format)
    stem = f"{slugify(run.suite.name)[:60] or 'run'}-{run.short_key}{report_format.name_suffix}"
    name = f"{stem}.{report_format.extension}"
    return StreamingHttpResponse(
        _iter_blocks(map(click.unstyle, fragments) if report_format.has_ansi_colors else fragments),
        content_type=f"{report_format.content_type}; charset=utf-8",
        headers={"Content-Disposition": content_disposition_header(True, name)},
    )


def _write_snapshot(run: Run, report_format: ReportFormat) -> Iterator[str]:
    with open_run_snapshot(run):
        yield from report_format.write(Report(run))


def _iter_blocks(fragments: Iterable[str]) -> Iterator[str]:
    """Join `fragments` into blocks, because one socket write per case is slow."""
    buffer, size = [], 0
    for fragment in fragments:
        buffer.append(fragment)
        if (size := size + len(fragment)) >= _BLOCK_CHARS:
            yield "".join(buffer)
            buffer, size = [], 0
    yield "".join(buffer)


def write_portable_suite(*, suite: Suite, stream: IO[bytes]) -> None:
    """Write `suite` with its cases, active policy and server defaults, but no API keys."""
    with read_snapshot():
        suite.refresh_from_db()
        policy, plan = get_active_policy(suite), apply_server_defaults(suite.plan)
        export_suite(suite=suite, plan=plan, policy=policy and policy.definition, stream=stream)
