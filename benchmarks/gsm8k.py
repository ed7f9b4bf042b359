"""Run each model's recorded GSM8K answers as a suite and compare with the data set's labels.

python -m benchmarks.gsm8k DIRECTORY/gsm8k.jsonl

Each row has `id`, `question`, `expected`, and `outputs` and `correct` by model.
"""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import EVALWORKS, measure_command


def main(path: Path) -> None:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    with tempfile.TemporaryDirectory() as name:
        directory, runs = Path(name), {}
        env = {"EVALWORKS_HOME": name, "EVALWORKS_DATABASE_URL": ""}
        for model in rows[0]["outputs"]:
            cases = [
                {
                    "id": row["id"],
                    "input": row["question"],
                    "expected": row["expected"],
                    "output": row["outputs"][model],
                }
                for row in rows
            ]
            assertions = [{"type": "numeric", "value": "{{expected}}"}]
            suite = {"name": model, "assertions": assertions, "cases": cases}
            (directory / "suite.json").write_text(json.dumps(suite))
            command = [EVALWORKS, "run", "suite.json", "--out", "report.json"]
            measure_command(command, directory, env)
            report = json.loads((directory / "report.json").read_text())
            runs[model] = report["run_id"]
            actual = [case["status"] == "passed" for case in report["cases"]]
            expected = [row["correct"][model] for row in rows]
            mismatch_count = sum(
                passed != is_correct for passed, is_correct in zip(actual, expected, strict=True)
            )
            print(
                f"{model:20}{sum(actual):5} passed{sum(expected):5} labelled correct"
                f"{mismatch_count:4} differ"
            )
        measure_command(
            [EVALWORKS, "compare", runs["6b_verification"], runs["175b_finetuning"]], directory, env
        )
        print((directory / "output.txt").read_text().partition("\n\n  ✗")[0])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
