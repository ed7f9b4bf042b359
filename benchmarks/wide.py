"""Time every feature through the CLI, the pages and the API, on suites of many shapes.

python -m benchmarks.wide plain=100,10000,100000 long=100,1000 --stack postgres
python -m benchmarks.wide all=100,2000 --only run 'export-*:cli' --skip export-html

A size is a number of cases, 100 or more. Each step runs once, in real processes over real HTTP,
after a small suite has warmed up the server. Tables go to standard output and progress to standard
error. It exits with 1 if any step returns a wrong result.
"""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from itertools import pairwise
from typing import Any

from benchmarks.deployment import (
    CONCURRENCY,
    INTERFACES,
    STRICTER_ASSERTION,
    Deployment,
    Workload,
    build_parser,
    count_case_ids,
    start_deployment,
)
from benchmarks.harness import (
    JUDGED_ASSERTIONS,
    SHAPES,
    Json,
    assert_equal,
    format_case_id,
    print_table,
)

_HUMAN_ASSERTION = {"type": "human", "name": "brand", "criteria": "Sounds like us."}
_FULL_FORMATS, _SUMMARY_FORMATS = ("json", "jsonl", "csv", "junit", "html"), ("markdown", "github")


def measure_import(workload: Workload) -> None:
    numbers = range(1, workload.size + 1)
    with (workload.deployment.directory / "tests.jsonl").open("w") as file:
        for case in (workload.shape.build_case(number, recorded=False) for number in numbers):
            test = {"vars": {"input": case["input"], "ticket": case["id"]}}
            print(json.dumps(test | {"metadata": case["metadata"]}), file=file)
    config = {
        "prompts": ["{{input}}"],
        "providers": ["openai:gpt-6-luna"],
        "defaultTest": {"assert": [{"type": "contains", "value": "refund"}]},
        "tests": "file://tests.jsonl",
    }
    source = workload.write_json("promptfooconfig.json", config)
    output_path = workload.deployment.directory / f"{workload.name}.yaml"
    workload.measure_interfaces(
        "import from promptfoo",
        lambda _: assert_equal(count_case_ids(output_path), workload.size, "Cases"),
        cli=lambda: workload.deployment.run_cli("import", source, "--out", str(output_path)),
    )


def measure_upload(workload: Workload) -> None:
    page, suite = workload.deployment.page, workload.empty_suite_id
    files = {interface: workload.write_cases_file(interface) for interface in workload.interfaces}

    def submit_upload_form() -> None:
        with files["page"].open("rb") as file:
            send = partial(page.post, f"/suites/{suite}/cases/upload", files={"file": file})
            html = send(200).text
            select_pattern = r'<select name="(column-\w+)".*?<option value="([^"]*)" selected'
            hidden_pattern = r'<input type="hidden" name="(\w+)" value="([^"]*)"'
            form = dict(re.findall(select_pattern, html, re.S) + re.findall(hidden_pattern, html))
            send(302, **form | {"mode": "replace", "import": "1"})
        workload.is_uploaded = True

    workload.measure_interfaces(
        "upload cases",
        lambda _: assert_equal(
            workload.deployment.api.get(f"suites/{suite}/")["case_count"], workload.size, "Cases"
        ),
        page=submit_upload_form,
        api=workload.upload_cases,
    )


def measure_suite_views(workload: Workload) -> None:
    page, api = workload.deployment.page, workload.deployment.api
    pk, file = workload.suite_id, workload.write_suite_file()
    workload.measure_interfaces(
        "check every case",
        cli=lambda: workload.deployment.run_cli("run", file, "--dry-run"),
        page=lambda: page.get(f"/suites/{pk}/readiness"),
    )
    # Not timed, because the server cached the result for the page request.
    assert_equal(api.get(f"suites/{pk}/readiness/")["ready"], True, "Ready")
    workload.measure_interfaces(
        "estimate",
        page=lambda: page.get("/runs/new", suite=pk),
        api=lambda: assert_equal(
            api.post("estimates/", 200, suite=pk)["obstacles"], [], "Obstacles"
        ),
    )
    search = f"{workload.shape.search_prefix}00042"
    workload.measure_interfaces(
        "search a suite",
        page=lambda: page.get(f"/suites/{pk}/cases", format_case_id(42), q=search),
        api=lambda: assert_equal(
            api.get(f"suites/{pk}/cases/", q=search)["results"][0]["id"],
            format_case_id(42),
            "First search result",
        ),
    )


def _measure_run(workload: Workload, step: str, *extra_assertions: Json) -> None:
    def run_with_cli() -> str:
        workload.deployment.run_cli("run", file, "--concurrency", str(CONCURRENCY))
        return "latest"

    with workload.use_extra_assertions(*extra_assertions):
        file = workload.write_suite_file(*extra_assertions)
        form = partial(
            workload.deployment.page.submit_form,
            "/runs/new",
            suite=workload.suite_id,
            concurrency=CONCURRENCY,
        )
        workload.measure_interfaces(
            step,
            lambda key: workload.runs.append(workload.verify_run(key)),
            cli=run_with_cli,
            page=lambda: workload.wait_for_run(
                workload.measure_step(f"start a {step}", "page", form)
            ),
            api=lambda: workload.wait_for_run(
                workload.measure_step(f"start a {step}", "api", workload.start_run)
            ),
        )


def measure_run_views(workload: Workload) -> None:
    page, api = workload.deployment.page, workload.deployment.api
    run, middle = workload.run_id, workload.size // 2
    run_path = f"/runs/{run}"

    def assert_result_count(count: int, **query: Any) -> None:
        assert_equal(api.get(f"runs/{run}/results/", **query)["count"], count, f"Cases for {query}")

    workload.measure_interfaces(
        "home", page=lambda: page.get("/", workload.name), api=lambda: api.get("suites/")
    )
    workload.measure_interfaces(
        "suite page",
        page=lambda: page.get(f"/suites/{workload.suite_id}", workload.name),
        api=lambda: api.get(f"suites/{workload.suite_id}/"),
    )
    workload.measure_interfaces(
        "run list",
        cli=lambda: workload.deployment.run_cli("runs"),
        page=lambda: page.get("/runs", run),
        api=lambda: assert_equal(
            api.get("runs/")["results"][0]["suite"], workload.name, "The newest run"
        ),
    )
    workload.measure_interfaces(
        "run page",
        page=lambda: page.get(run_path, format_case_id(1)),
        api=lambda: assert_result_count(workload.size),
    )
    workload.measure_interfaces(
        "its last page", page=lambda: page.get(run_path, format_case_id(workload.size), page=10**6)
    )
    filters: Json = {"status": "failed", "metadata.group": f"g{10 % workload.shape.group_count}"}
    matching_count = sum(
        n % workload.shape.group_count == 10 % workload.shape.group_count
        for n in range(10, workload.size + 1, 10)
    )
    workload.measure_interfaces(
        "filter",
        page=lambda: page.get(run_path, format_case_id(10), **filters),
        api=lambda: assert_result_count(matching_count, **filters),
    )
    # The server caches each search and sort order, so the page and the API use different ones.
    workload.measure_interfaces(
        "search",
        page=lambda: page.get(
            run_path, format_case_id(42), q=f"{workload.shape.search_prefix}00042"
        ),
        api=lambda: assert_result_count(
            len(range(43, workload.size + 1, 100_000)), q=f"{workload.shape.search_prefix}00043"
        ),
    )
    workload.measure_interfaces(
        "sort",
        page=lambda: page.get(run_path, "case-0", order="latency"),
        api=lambda: assert_result_count(workload.size, order="score"),
    )
    workload.measure_interfaces(
        "breakdown by metadata", page=lambda: page.get(f"{run_path}/metadata", "=g", by="group")
    )
    workload.measure_interfaces(
        "breakdown by assertion", page=lambda: page.get(f"{run_path}/assertions", "not_contains")
    )
    workload.measure_interfaces(
        "case page",
        page=lambda: page.get(f"{run_path}/cases/{middle}", format_case_id(middle)),
        api=lambda: api.get(f"runs/{run}/results/{format_case_id(middle)}/"),
    )


def measure_gate(workload: Workload) -> None:
    api, run, policy = workload.deployment.api, workload.run_id, workload.plan["policy"]
    draft = policy | {"rules": [policy["rules"][0] | {"minimum": 0.95}, *policy["rules"][1:]]}
    file = workload.write_json("policy.json", draft)
    workload.measure_interfaces(
        "gate",
        cli=lambda: workload.deployment.run_cli("gate", run),
        api=lambda: workload.verify_run(run),
    )
    workload.measure_interfaces(
        "gate by another policy",
        lambda result: assert_equal(result["status"], "failed", "Gate status"),
        cli=lambda: json.loads(workload.deployment.run_cli("policy", "evaluate", run, file)),
        api=lambda: api.post(f"runs/{run}/evaluate/", 200, definition=draft),
    )
    check_path = f"/suites/{workload.suite_id}/policy/check"
    workload.measure_interfaces(
        "back-test",
        lambda response_text: assert_equal(run in response_text, True, "Backtest includes the run"),
        page=lambda: (
            workload.deployment.page.post(check_path, 200, definition=json.dumps(draft)).text
        ),
        api=lambda: str(
            api.post(f"suites/{workload.suite_id}/policies/backtest/", 200, definition=draft)
        ),
    )


def measure_export(workload: Workload, kind: str) -> None:
    run, output_path = workload.run_id, workload.deployment.directory / "export"

    def verify_export(_: object) -> None:
        if kind in _FULL_FORMATS:
            assert_equal(count_case_ids(output_path), workload.size, "Cases")
        assert_equal(output_path.stat().st_size > 0, True, "Export is not empty")
        output_path.unlink()

    workload.measure_interfaces(
        f"export {kind}",
        verify_export,
        cli=lambda: workload.deployment.run_cli(
            "export", run, "--format", kind, "--out", str(output_path)
        ),
        page=lambda: workload.deployment.page.download_file(
            f"/runs/{run}/export?as={kind}", output_path
        ),
        api=lambda: workload.deployment.api.download_file(
            f"runs/{run}/export/?as={kind}", output_path
        ),
    )


def measure_retry(workload: Workload) -> None:
    run, keys = workload.run_id, iter([format_case_id(workload.size - n) for n in range(3)])
    retried_count = [0]

    def verify_retry(_: object) -> None:
        retried_count[0] += 1
        run_data = workload.deployment.wait_for_run(workload.verify_run(run))
        assert_equal(run_data["summary"]["retried_cases"], retried_count[0], "Retried cases")

    workload.measure_interfaces(
        "retry a case",
        verify_retry,
        cli=lambda: workload.deployment.run_cli("retry", run, "--case", next(keys)),
        page=lambda: workload.wait_for_run(
            workload.deployment.page.submit_form(f"/runs/{run}/retry", case=next(keys))
        ),
        api=lambda: workload.wait_for_run(
            workload.deployment.api.post(f"runs/{run}/retry/", 202, cases=[next(keys)])["id"]
        ),
    )


def measure_regrade(workload: Workload) -> None:
    run, file = workload.run_id, workload.write_suite_file(STRICTER_ASSERTION)
    with workload.use_extra_assertions(STRICTER_ASSERTION):
        workload.measure_interfaces(
            "regrade",
            lambda _: workload.regrades.append(
                workload.verify_run("latest", workload.passing_count - workload.regression_count)
            ),
            cli=lambda: workload.deployment.run_cli("regrade", run, file),
            page=lambda: workload.wait_for_run(
                workload.deployment.page.submit_form(f"/runs/{run}/regrade")
            ),
            api=lambda: workload.wait_for_run(workload.start_regrade()),
        )


def measure_comparison(workload: Workload) -> None:
    base, run = workload.run_id, workload.regraded_run_id
    workload.measure_interfaces(
        "compare",
        lambda count: assert_equal(count, workload.regression_count, "Cases that changed"),
        cli=lambda: json.loads(
            workload.deployment.run_cli("compare", base, run, "--format", "json")
        )["regressed"],
        # The runs are swapped, because the server caches each pairing.
        api=lambda: workload.deployment.api.get(f"runs/{base}/compare/", base=run)["improved"],
    )
    workload.measure_interfaces(
        "compare",
        page=lambda: workload.deployment.page.get(
            "/compare", format_case_id(7), base=base, run=run
        ),
    )


def measure_review(workload: Workload) -> None:
    page, api = workload.deployment.page, workload.deployment.api
    assert workload.run_id
    with workload.use_extra_assertions(_HUMAN_ASSERTION):
        key = workload.measure_step(
            "regrade into the queue", "api", lambda: workload.wait_for_run(workload.start_regrade())
        )
    run = workload.verify_run(key, 0, "unavailable")
    workload.measure_interfaces(
        "review queue",
        page=lambda: page.get("/review", "case-0", run=run),
        api=lambda: assert_equal(len(api.get(f"runs/{run}/queue/")["results"]), 50, "Items"),
    )
    url = page.submit_form(f"/review/start?run={run}")
    pk = re.findall(r"items/(\d+)", url)[0]
    form: Json = {"item": pk, f"item-{pk}-choice": 4, f"item-{pk}-rationale": "It does."}
    rating = {"case": format_case_id(99), "sample": 1, "assertion": "brand", "rating": 4}
    workload.measure_interfaces("review page", page=lambda: page.get(url, "Sounds like us."))
    workload.measure_interfaces(
        "submit a review",
        lambda _: assert_equal(
            bool(api.get(f"runs/{run}/reviews/")["results"]), True, "Review is stored"
        ),
        page=lambda: page.submit_form(url, **form),
        api=lambda: api.post(f"runs/{run}/reviews/", 201, rationale="It does.", **rating),
    )


def measure_deletion(workload: Workload) -> None:
    runs = [workload.run_id, *workload.runs[1:], *workload.regrades]
    if len(runs) == 1 and {"page", "api"} <= {*workload.interfaces}:
        runs.append(workload.regraded_run_id)
    workload.measure_interfaces(
        "delete a run",
        lambda _: workload.deployment.api.send_request("GET", f"runs/{runs.pop(0)}/", 404),
        page=lambda: workload.deployment.page.submit_form(f"/runs/{runs[0]}/delete"),
        api=lambda: workload.deployment.api.send_request("DELETE", f"runs/{runs[0]}/", 204),
    )


FEATURES: dict[str, Callable[[Workload], None]] = {
    "import": measure_import,
    "upload": measure_upload,
    "suite": measure_suite_views,
    "run": lambda workload: _measure_run(workload, "run"),
    "browse": measure_run_views,
    "gate": measure_gate,
    **{
        f"export-{kind}": partial(measure_export, kind=kind)
        for kind in _FULL_FORMATS + _SUMMARY_FORMATS
    },
    "retry": measure_retry,
    "regrade": measure_regrade,
    "compare": measure_comparison,
    "judged": lambda workload: _measure_run(workload, "judged run", *JUDGED_ASSERTIONS),
    "review": measure_review,
    "delete": measure_deletion,
}


def select_interfaces(feature: str, only: list[str], skip: list[str]) -> tuple[str, ...]:
    """Return the interfaces through which to time `feature`."""

    def is_matched(patterns: list[str], interface: str) -> bool:
        names = feature, f"{feature}:{interface}"
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)

    return tuple(
        candidate
        for candidate in INTERFACES
        if is_matched(only, candidate) and not is_matched(skip, candidate)
    )


def measure_features(workload: Workload, only: list[str], skip: list[str], deadline: float) -> None:
    for name, feature in FEATURES.items():
        workload.interfaces = select_interfaces(name, only, skip)
        if workload.interfaces and time.monotonic() < deadline:
            feature(workload)


def is_superlinear(points: list[tuple[int, float]]) -> bool:
    """Return whether a time exceeds the linear trend of the previous two, beyond noise."""
    return any(
        last > 1.3 * (second + (max(second - first, 0) + 0.1 * second + 0.02) * (c - b) / (b - a))
        for ((a, first), (b, second)), (_, (c, last)) in pairwise(pairwise([(0, 0.0), *points]))
    )


def format_cell(workloads: list[Workload], key: tuple[str, str], metric: str) -> str:
    if not any(key in workload.timings for workload in workloads):
        return ""
    points = {
        workload.size: getattr(timing, metric)
        for workload in workloads
        if (timing := workload.timings.get(key))
    }
    text = " / ".join(
        _format_seconds(points[workload.size])
        if workload.size in points
        else "FAILED"
        if key in workload.timings
        else "–"
        for workload in workloads
    )
    return f"**{text} ↑**" if is_superlinear([*points.items()]) else text


def _format_seconds(value: float) -> str:
    return f"{value:.{2 if value < 1 else 1}f}"


def iter_rows(workloads: list[Workload], metric: str) -> Iterator[list[str]]:
    for step in dict.fromkeys(step for workload in workloads for step, _ in workload.timings):
        peaks = (
            timing.peak_mb
            for workload in workloads
            if (timing := workload.timings.get((step, "cli")))
        )
        cells = [format_cell(workloads, (step, interface), metric) for interface in INTERFACES]
        yield [step, *cells, " / ".join(f"{peak:.0f}" for peak in peaks)]


def run_warmup(deployment: Deployment, arguments: argparse.Namespace) -> None:
    """Load modules and compile templates, so that no timed step includes them."""
    deployment.add_provider()
    workload = Workload(deployment, "warm-up", SHAPES["plain"], 100)
    measure_features(
        workload, arguments.only, [*arguments.skip, "*:cli", "import", "delete"], float("inf")
    )
    for _ in range(arguments.other_runs):
        workload.wait_for_run(workload.start_run())


def _parse_workload_argument(text: str) -> list[tuple[str, list[int]]]:
    names, _, numbers = text.partition("=")
    shapes = [*SHAPES] if names == "all" else names.split(",")
    sizes = sorted({int(number) for number in (numbers or "100,10000").split(",")})
    if sizes[0] < 100 or not {*shapes} <= SHAPES.keys():
        raise ValueError(text)
    return [(shape, sizes) for shape in shapes]


def main() -> None:
    parser = build_parser(__doc__)
    shapes = f"SHAPES=SIZES, of all, {', '.join(SHAPES)}"
    parser.add_argument("work", nargs="+", type=_parse_workload_argument, help=shapes)
    features = f"FEATURE[:cli|page|api], with * for any, of\n{', '.join(FEATURES)}"
    parser.add_argument("--only", nargs="+", default=["*"], help=features)
    parser.add_argument("--skip", nargs="+", default=[], help="features to omit, as for --only")
    parser.add_argument("--recorded", action="store_true", help="use recorded answers")
    parser.add_argument("--other-runs", type=int, default=0, help="small runs to store first")
    parser.add_argument("--cpu", action="store_true", help="show CPU time, excluding PostgreSQL")
    parser.add_argument(
        "--minutes", type=float, default=1e6, help="time limit for starting features"
    )
    arguments = parser.parse_args()
    for pattern in arguments.only + arguments.skip:
        if not any(select_interfaces(feature, [pattern], []) for feature in FEATURES):
            parser.error(f"No feature matches {pattern}.")
    deadline, failure_count = time.monotonic() + arguments.minutes * 60, 0
    metric, unit = ("cpu_s", "CPU seconds") if arguments.cpu else ("wall_s", "seconds")
    print("↑ grows faster than its input. – was not reached in time.\n")
    with start_deployment(arguments) as deployment:
        run_warmup(deployment, arguments)
        for name, sizes in dict(
            shape_sizes for work in arguments.work for shape_sizes in work
        ).items():
            shape = SHAPES[name]
            # A case records one answer, and long answers would exceed the upload limit.
            recorded = arguments.recorded and name not in ("samples", "long")
            workloads = [
                Workload(deployment, f"{name}-{size}", shape, size, recorded) for size in sizes
            ]
            try:
                for workload in workloads:
                    measure_features(workload, arguments.only, arguments.skip, deadline)
                    failure_count += None in workload.timings.values()
            finally:
                cases = " / ".join(f"{size:,}" for size in sizes)
                print(
                    f"{shape.description}{', recorded' * recorded}, {arguments.stack}: "
                    f"{unit}, {cases} cases"
                )
                print_table(["", "CLI", "Page", "API", "CLI peak MB"], iter_rows(workloads, metric))
        errors = deployment.read_logged_errors()
    if failure_count or errors:
        raise SystemExit("\n".join(["Some steps failed.", *errors[:10]]))


if __name__ == "__main__":
    main()
