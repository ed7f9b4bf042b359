"""Coverage of the human pass rate by the corrected and the uncorrected 95% interval.

python -m benchmarks.calibration DIRECTORY/judge_vs_human.jsonl

Each draw samples a run's cases from the file, with replacement, and audits a random subset. A
rating passes at the stated threshold; the human rating is the median.
"""

import json
import random
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median

from engine.statistics import ConfusionMatrix, compute_corrected_pass_rate, compute_wilson_interval


def measure_coverage(
    rows: Sequence[tuple[bool, bool]], *, cases: int, audits: int, draws: int
) -> tuple[float, float, float]:
    """Return the corrected coverage, raw coverage and ratio of draws with too few audits.

    Each of `rows` is (human passed, judge passed).
    """
    rng, true_rate = random.Random(0), fmean(human for human, _ in rows)
    corrected, raw = [], []
    for _ in range(draws):
        run = rng.choices(rows, k=cases)
        judge_rate = fmean(judge for _, judge in run)
        audit_counts = Counter(rng.sample(run, audits))
        low, high = compute_wilson_interval(judge_rate, cases)
        raw.append(low <= true_rate <= high)
        cells = (
            audit_counts[True, True],
            audit_counts[False, True],
            audit_counts[True, False],
            audit_counts[False, False],
        )
        if estimate := compute_corrected_pass_rate(judge_rate, cases, ConfusionMatrix(*cells)):
            corrected.append(estimate[1][0] <= true_rate <= estimate[1][1])
    return fmean(corrected), fmean(raw), 1 - len(corrected) / draws


def main(path: Path) -> None:
    rated = [json.loads(line) for line in path.read_text().splitlines()]
    print("threshold  audits  corrected  uncorrected  too few audits")
    for threshold in (3, 4):
        rows = [(median(row["human"]) >= threshold, row["judge"] >= threshold) for row in rated]
        for audits in (20, 50, 100):
            ratios = measure_coverage(rows, cases=500, audits=audits, draws=2000)
            print(f"{threshold:9}{audits:8}", *(f"{ratio:11.1%}" for ratio in ratios))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
