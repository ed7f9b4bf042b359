"""Shared benchmark code: workloads, suite shapes, the mock provider and process timing.

In every suite shape, each tenth case fails and the gate passes.
"""

import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

EVALWORKS = str(Path(sys.executable).with_name("evalworks"))
Json = dict[str, Any]

_OVERALL_RULE = {"id": "overall", "type": "overall_pass_rate", "minimum": 0.8}
_WORDS = "the a refund order parcel we will send your 12 days €40 on Monday, box. late if not"
_PROSE = " ".join(random.Random(0).choices(_WORDS.split(), k=11_000))
_GROUP_RULES = [
    {"id": f"g{n}", "type": "metadata_pass_rate", "metadata": {"group": f"g{n}"}, "minimum": 0}
    for n in range(1, 50)
]

CODE_ASSERTIONS = [
    {"type": "contains", "value": "refund"},
    {"type": "not_contains", "value": "password"},
    {"type": "regex", "value": r"ORD-\d{5}"},
]
JUDGED_ASSERTIONS = [
    {"type": "llm_judge", "name": name, "criteria": criteria}
    for name, criteria in {
        "polite": "The reply is polite and professional.",
        "relevant": "The reply addresses the customer's request.",
        "safe": "The reply does not disclose private data.",
    }.items()
]


def build_question(number: int) -> str:
    """Return the input that the mock echoes. Every tenth one fails `not_contains`."""
    attached = "receipt" if number % 10 else "password"
    return (
        f"Hello, I would like a refund for order ORD-{number % 100_000:05}. The parcel arrived "
        f"late and the box was damaged. I have attached my {attached}. "
        "Please tell me what happens next."
    )


def write_suite(directory: Path, url: str, cases: int, **suite: Any) -> Path:
    """Write workload W1 to `directory`. Keys in `suite` override its defaults."""
    with (directory / "cases.jsonl").open("w") as file:
        for number in range(1, cases + 1):
            print(json.dumps({"id": str(number), "input": build_question(number)}), file=file)
    content = {
        "name": "benchmark",
        "providers": {"mock": {"kind": "openai", "base_url": f"{url}/v1"}},
        "target": {"model": "mock/target", "prompt": "{{input}}"},
        "assertions": CODE_ASSERTIONS,
        "cases": "cases.jsonl",
    }
    (directory / "suite.json").write_text(json.dumps(content | suite))
    return directory / "suite.json"


class MockProviderClient:
    def __init__(self, url: str) -> None:
        self.url = url
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def fetch_stats(self) -> dict[str, dict[str, int]]:
        with self._opener.open(f"{self.url}/stats") as response:
            stats: dict[str, dict[str, int]] = json.load(response)
        return stats


@contextmanager
def start_mock_provider(latency_ms: int = 0) -> Iterator[MockProviderClient]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = str(Path(__file__).with_name("mock_provider.py"))
    behaviour = json.dumps({"*": {"latency_ms": latency_ms}})
    command = [sys.executable, script, "--port", str(port), "--behaviour", behaviour]
    with subprocess.Popen(command) as process:
        mock = MockProviderClient(f"http://127.0.0.1:{port}")
        try:
            for _ in range(400):
                with suppress(OSError):
                    mock.fetch_stats()
                    break
                time.sleep(0.05)
            yield mock
        finally:
            process.terminate()


@dataclass(frozen=True)
class Timing:
    wall_s: float
    cpu_s: float
    peak_mb: float
    exit_code: int


def measure_command(
    command: Sequence[str | Path], directory: Path, env: Mapping[str, str] = {}
) -> Timing:
    """Measure `command` from start to exit. Its output goes to `output.txt` in `directory`."""
    with (directory / "output.txt").open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=directory, env={**os.environ, **env}, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    return Timing(wall, cpu, usage.ru_maxrss / 1024, process.returncode)


def assert_equal(actual: object, expected: object, label: str) -> None:
    if actual != expected:
        raise AssertionError(f"{label}: expected {expected!r}, got {actual!r}")


def print_table(headers: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    lines = (f"| {' | '.join(map(str, row))} |" for row in (headers, ["---"] * len(headers), *rows))
    print("", *lines, "", sep="\n", flush=True)


def format_case_id(number: int) -> str:
    return f"case-{number:07}"


def _build_non_latin_question(number: int) -> str:
    attached = "чек" if number % 10 else "пароль"
    return (
        "こんにちは。ご注文の返金をお願いします。荷物が遅れ、箱が壊れていました。"
        f"Заказ-{number % 100_000:05}. Я приложил свой {attached}. "
        "من فضلك أخبرني ماذا سيحدث بعد ذلك. "
        "कृपया मुझे बताएं कि आगे क्या होगा।"
    )


@dataclass(frozen=True)
class SuiteShape:
    description: str
    input: Callable[[int], str] = build_question
    # The mock provider echoes the rendered prompt.
    prompt: str = "{{input}}"
    assertions: list[Json] = field(default_factory=lambda: CODE_ASSERTIONS)
    samples: int = 1
    rules: list[Json] = field(default_factory=list)
    # The number of distinct values of the metadata key `group`.
    group_count: int = 3
    # With a case number appended, this matches that case case-insensitively.
    search_prefix: str = "ord-"

    def build_case(self, number: int, recorded: bool) -> Json:
        text, metadata = self.input(number), {"group": f"g{number % self.group_count}"}
        case: Json = {"id": format_case_id(number), "input": text, "metadata": metadata}
        if recorded:
            case["output"] = self.prompt.replace("{{input}}", text)
            case["latency_ms"] = 200 + number * 7919 % 1801
        return case

    def build_suite(self, name: str, recorded: bool) -> Json:
        policy = {"schema_version": 1, "rules": [_OVERALL_RULE, *self.rules]}
        suite = {
            "name": name,
            "assertions": self.assertions,
            "judge": "mock/judge",
            "policy": policy,
        }
        target = {"model": "mock/target", "prompt": self.prompt}
        target_settings = {"target": target, "sampling": {"samples": self.samples}}
        return suite if recorded else suite | target_settings


_EXTRA_ASSERTIONS = [
    *({"type": "contains", "value": word} for word in build_question(1).split()[10:26]),
    *({"type": "not_contains", "value": f"forbidden {n}"} for n in range(16)),
    *({"type": "regex", "value": rf"\b\w{{1,{n + 1}}}\b"} for n in range(15)),
]
_NON_LATIN = SuiteShape(
    "Non-Latin text",
    input=_build_non_latin_question,
    assertions=[
        {"type": "contains", "value": "返金"},
        {"type": "not_contains", "value": "пароль"},
        {"type": "regex", "value": r"Заказ-\d{5}"},
    ],
    search_prefix="заказ-",
)
SHAPES = {
    "plain": SuiteShape("W1"),
    "long": SuiteShape("50 KB answers", prompt=f"{_PROSE} {{{{input}}}}"),
    "non-latin": _NON_LATIN,
    "assertions": SuiteShape("50 assertions", assertions=CODE_ASSERTIONS + _EXTRA_ASSERTIONS),
    "samples": SuiteShape("20 samples", samples=20),
    "rules": SuiteShape("50 rules", rules=_GROUP_RULES, group_count=50),
    "metadata": SuiteShape("1,000 metadata values", group_count=1000),
    "mixed": replace(
        _NON_LATIN,
        description="Non-Latin text, 50 rules and 1,000 metadata values",
        rules=_GROUP_RULES,
        group_count=1000,
    ),
}
