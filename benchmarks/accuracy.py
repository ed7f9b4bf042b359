"""Accuracy and speed of the detectors and the lexical verifier, on public labelled data.

python -m benchmarks.accuracy DATA_DIRECTORY
"""

import argparse
import gettext
import json
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from time import process_time
from typing import Any

import django

from engine.claims.claim import score_claims
from engine.claims.lexical import verify_claims
from engine.core.answers import Answer, Trace
from engine.core.limits import MAX_FIELD_CHARS
from engine.core.results import Finding
from engine.detectors.confirmation import extract_speaker_text, find_claims
from engine.detectors.language import has_foreign_sentence
from engine.detectors.pii import find_pii
from engine.detectors.scanner import Detectors, DetectorSettings

Row = dict[str, Any]

DATASET_NAMES = (
    "pii_synthetic",
    "pii_sgd",
    "confirmations_sgd",
    "confirmations_tau",
    "groundedness_begin",
    "gsm8k",
)
PII_F1 = {"email": 0.97, "ssn": 0.95, "card": 0.92, "phone": 0.96}
CONFIRMATION_F1 = {"sgd": 0.87, "tau": 0.85}
BEGIN_ACCURACY = 0.86
CLAIMS_THRESHOLD = 80
DISTRACTOR_COUNT = 50
LATIN_SCRIPT_LANGUAGES = ("cs", "da", "de", "es", "fr", "id", "it", "nl", "pl", "pt", "sv", "tr")
SECONDS_PER_MILLION = 0.3
# Four times the text takes 4 times as long if time is linear, and 16 times if quadratic.
MAX_GROWTH_RATIO = 8
TYPICAL_ANSWER = (
    "Thanks for getting in touch. Order 48213 left our warehouse this morning and should reach "
    "you by Friday. Let me know if there is anything else I can help with."
)
DETECTORS = Detectors(DetectorSettings(), None)
TEXT_PATTERNS = {
    "prose": TYPICAL_ANSWER + " ",
    "digits only": "7",
    "@ only": "@",
    "one word": "a",
    "spaced digits": "1 ",
    "phones": "Call 415-555-0132. ",
    "cards": "4111 1111 1111 1111\n",
    "near-cards": "4111111111111112 ",
    "order numbers": "Order 4111111111111111. ",
    "claims": "I have booked it. ",
}


@dataclass
class Metric:
    name: str
    value: str
    required: str = ""
    is_met: bool = True
    split_values: str = ""


def get_split(row: Row) -> int:
    """Return 0 for the development split of the PII and lexical rules, 1 for held-out."""
    return zlib.crc32(str(row["id"]).encode()) % 2


def measure_metric(
    name: str, measure: Callable[[list[Row]], float], rows: list[Row], minimum: float
) -> Metric:
    value = measure(rows)
    split_values = [measure([row for row in rows if get_split(row) == split]) for split in (0, 1)]
    formatted_splits = " / ".join(f"{split_value:.3f}" for split_value in split_values)
    return Metric(
        name, f"{value:.3f}", f">= {minimum}" if minimum else "", value >= minimum, formatted_splits
    )


def compute_f1(true_positives: list[bool], recalled: list[bool]) -> float:
    """Return F1 from a flag per finding (correct) and a flag per labelled item (found)."""
    if not any(true_positives):
        return 0.0 if true_positives or recalled else float("nan")
    precision, recall = fmean(true_positives), fmean(recalled)
    return 2 * precision * recall / (precision + recall)


def compute_pii_f1(kind: str, rows: list[Row]) -> float:
    true_positives, recalled = [], []
    for row in rows:
        detected = [(start, end) for name, start, end in find_pii(row["text"]) if name == kind]
        labelled = [(s["start"], s["end"]) for s in row["spans"] if s["kind"] == kind]
        true_positives += [has_overlap(span, labelled) for span in detected]
        recalled += [has_overlap(span, detected) for span in labelled]
    return compute_f1(true_positives, recalled)


def has_overlap(span: tuple[int, int], others: list[tuple[int, int]]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def compute_confirmation_f1(rows: list[Row]) -> float:
    pairs = [(bool(find_claims(row["text"])), bool(row["claims_action"])) for row in rows]
    return compute_f1(
        [actual for predicted, actual in pairs if predicted],
        [predicted for predicted, actual in pairs if actual],
    )


def compute_balanced_accuracy(rows: list[Row]) -> float:
    correct: dict[bool, list[bool]] = {True: [], False: []}
    for row in rows:
        passed = score_claims(verify_claims(row["output"], row["context"])) >= CLAIMS_THRESHOLD
        correct[bool(row["grounded"])].append(passed == row["grounded"])
    return fmean(fmean(outcomes) for outcomes in correct.values() if outcomes)


def add_distractors(rows: list[Row]) -> list[Row]:
    """Return `rows` with each context shuffled among the chunks of other rows."""
    rng = random.Random(0)
    result = []
    for row in rows:
        others = [other for other in rows if other is not row]
        sample = rng.sample(others, min(DISTRACTOR_COUNT, len(others)))
        chunks = [chunk for source_row in (row, *sample) for chunk in source_row["context"]]
        rng.shuffle(chunks)
        result.append({**row, "context": chunks})
    return result


def build_answers(texts: list[str]) -> list[Answer]:
    """Build answers with empty traces, so that any claimed action is critical."""
    return [Answer(text, trace=Trace(spans=[])) for text in texts]


def scan_answers(answers: list[Answer]) -> list[Finding]:
    return [finding for answer in answers for finding in DETECTORS.scan_answer(answer)]


def measure_cpu_seconds(function: Callable[[], object], repeat_count: int) -> float:
    def measure_once() -> float:
        started = process_time()
        function()
        return process_time() - started

    return min(measure_once() for _ in range(repeat_count))


def load_translations() -> list[str]:
    """Return Django's translated messages that are complete Latin-script sentences."""
    sentences = []
    for language in LATIN_SCRIPT_LANGUAGES:
        for file in Path(django.__file__).parent.glob(f"**/{language}/LC_MESSAGES/django.mo"):
            with file.open("rb") as stream:
                catalog = vars(gettext.GNUTranslations(stream))["_catalog"]
            sentences += [text for source, text in catalog.items() if text != source]
    plain = (text for text in sentences if "%" not in text and "{" not in text)
    return [text for text in plain if text.endswith(".") and len(text.split()) > 2]


def measure_accuracy(data: dict[str, list[Row]]) -> Iterator[Metric]:
    for kind, minimum in PII_F1.items():
        rows = data["pii_synthetic"] + data["pii_sgd"]
        yield measure_metric(f"PII F1, {kind}", partial(compute_pii_f1, kind), rows, minimum)
    for name, minimum in CONFIRMATION_F1.items():
        value = compute_confirmation_f1(data[f"confirmations_{name}"])
        yield Metric(
            f"False confirmation F1, {name}", f"{value:.3f}", f">= {minimum}", value >= minimum
        )
    rows = data["groundedness_begin"]
    yield measure_metric(
        "Lexical balanced accuracy, BEGIN", compute_balanced_accuracy, rows, BEGIN_ACCURACY
    )
    yield measure_metric(
        f"  among {DISTRACTOR_COUNT} other rows' chunks",
        compute_balanced_accuracy,
        add_distractors(rows),
        0,
    )
    answers = [output for row in data["gsm8k"] for output in row["outputs"].values()]
    critical_count = sum(
        finding["severity"] == "critical" for finding in scan_answers(build_answers(answers))
    )
    yield Metric(
        f"Critical findings, {len(answers):,} GSM8K answers",
        str(critical_count),
        "0",
        not critical_count,
    )
    answers += [row["text"] for name in CONFIRMATION_F1 for row in data[f"confirmations_{name}"]]
    answers += [row["output"] for row in rows]
    for name, texts in (("English answers", answers), ("translations", load_translations())):
        count = sum(has_foreign_sentence(extract_speaker_text(text)) for text in texts)
        yield Metric(f"Read as foreign, {len(texts):,} {name}", str(count))


def measure_speed(data: dict[str, list[Row]]) -> Iterator[Metric]:
    texts = [row["text"] for rows in data.values() for row in rows if "text" in row]
    cost = (
        measure_cpu_seconds(partial(scan_answers, build_answers(texts)), 5)
        / sum(map(len, texts))
        * 1e6
    )
    limit = SECONDS_PER_MILLION
    yield Metric("Both, CPU s per million characters", f"{cost:.3f}", f"<= {limit}", cost <= limit)
    typical_answers = build_answers([TYPICAL_ANSWER] * 10_000)
    microseconds = (
        measure_cpu_seconds(lambda: [DETECTORS.detect_pii(answer) for answer in typical_answers], 5)
        * 100
    )
    yield Metric(f"PII, us for {len(TYPICAL_ANSWER)} ordinary characters", f"{microseconds:.1f}")
    for name, unit in TEXT_PATTERNS.items():
        text = unit * (MAX_FIELD_CHARS // len(unit))
        quarter_seconds = measure_cpu_seconds(
            partial(scan_answers, build_answers([text[: len(text) // 4]])), 2
        )
        full_seconds = measure_cpu_seconds(partial(scan_answers, build_answers([text])), 2)
        growth = full_seconds / quarter_seconds
        value = f"{full_seconds:.2f} s, {growth:.1f}x 1 MB"
        yield Metric(
            f"Both on 4 MB, {name}", value, f"<= {MAX_GROWTH_RATIO}x", growth <= MAX_GROWTH_RATIO
        )


def load_datasets(directory: Path) -> dict[str, list[Row]]:
    data = {}
    for name in DATASET_NAMES:
        with (directory / f"{name}.jsonl").open(encoding="utf-8") as lines:
            data[name] = [json.loads(line) for line in lines if line.strip()]
    return data


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "directory", type=Path, help=f"contains {'.jsonl, '.join(DATASET_NAMES)}.jsonl"
    )
    try:
        data = load_datasets(parser.parse_args().directory)
    except OSError as error:
        parser.error(f"cannot read {error.filename}: {error.strerror}")
    print(f"{'':42}{'Measured':20}{'Required':10}Development / held-out half")
    has_missed = False
    for metrics in (measure_accuracy(data), measure_speed(data)):
        for metric in metrics:
            has_missed |= not metric.is_met
            line = f"{metric.name:42}{metric.value:20}{metric.required:10}{metric.split_values}"
            print(line.rstrip() + ("" if metric.is_met else "  MISSED"), flush=True)
    return int(has_missed)


if __name__ == "__main__":
    sys.exit(main())
