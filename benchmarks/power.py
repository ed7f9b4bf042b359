"""Simulate the alarm rate of `no_regression` and of a fixed threshold, with a seed.

python -m benchmarks.power

Four cases in five always pass or always fail; the fifth passes half the time. The baseline passes
85% overall. A drop makes that ratio of cases, among those that always passed, fail. The fixed
threshold is the baseline run's pass rate, as a team would set it after one good run.
"""

import random
from types import SimpleNamespace
from typing import Any, cast

from engine.core.results import Status
from engine.core.settings import Sampling
from engine.statistics import PairedCounts
from policies.evidence import BaselineComparison
from policies.rules.regression import NoRegression

_PASS_PROBABILITIES, _WEIGHTS = (1, 0.5, 0), (0.75, 0.2, 0.05)
_RULE = NoRegression(id="rule", type=NoRegression.type_name)


def simulate_alarm_rates(
    *, cases: int, drop: float, samples: int = 1, trials: int
) -> tuple[float, float]:
    """Return the alarm rates of the rule and of the fixed threshold."""
    rng = random.Random(f"{cases} {drop} {samples}")
    sampling = Sampling(samples=samples, reducer="majority")

    def simulate_case(probability: float) -> bool:
        statuses: list[Status] = [
            "passed" if rng.random() < probability else "failed" for _ in range(samples)
        ]
        return sampling.reduce_statuses(statuses) == "passed"

    rule_alarms = threshold_alarms = 0
    for _ in range(trials):
        regressed = improved = 0
        for probability in rng.choices(_PASS_PROBABILITIES, _WEIGHTS, k=cases):
            is_broken = probability == 1 and rng.random() < drop / _WEIGHTS[0]
            before, after = simulate_case(probability), not is_broken and simulate_case(probability)
            regressed += before and not after
            improved += after and not before
        rule_alarms += _is_rule_failed(PairedCounts(cases, regressed, improved))
        threshold_alarms += regressed > improved
    return rule_alarms / trials, threshold_alarms / trials


def _is_rule_failed(counts: PairedCounts) -> bool:
    records = SimpleNamespace(compare_with_baseline=lambda *_: BaselineComparison("base", counts))
    return (
        _RULE.measure_evidence(cast(Any, SimpleNamespace(finished=True, records=records))).status
        == "failed"
    )


def main() -> None:
    print("cases  no drop  3 samples  2 points  5 points  10 points  threshold, no drop")
    for cases in (50, 100, 200, 500, 1000, 2000):
        false_alarms, threshold = simulate_alarm_rates(cases=cases, drop=0, trials=2000)
        sampled, _ = simulate_alarm_rates(cases=cases, drop=0, samples=3, trials=2000)
        power = (
            simulate_alarm_rates(cases=cases, drop=drop, trials=2000)[0]
            for drop in (0.02, 0.05, 0.1)
        )
        print(
            f"{cases:5}", *(f"{rate:9.1%}" for rate in (false_alarms, sampled, *power, threshold))
        )


if __name__ == "__main__":
    main()
