"""Replay recorded pairwise verdicts through a local server and print order consistency.

python -m benchmarks.pairwise FILE

Each line of FILE has `id`, `input`, `output_a`, `output_b`, `gold` and `verdicts`: for each judge,
the output that it chose (`a` or `b`) in the orders `ab` and `ba`. This checks how Evalworks
presents the two orders and counts the verdicts. It does not measure the quality of Evalworks's
judge prompt.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from benchmarks.harness import EVALWORKS

Row = dict[str, Any]

_SECTION = re.compile(r"<(\w+-\w+)>\n(.*?)\n</\1>", re.DOTALL)


@contextmanager
def serve_replay_judge(rows: list[Row]) -> Iterator[str]:
    """Yield the URL of a judge that identifies a request by its texts and their order."""
    recorded = {
        (row["input"], *(row[f"output_{side}"] for side in order)): (row, order)
        for row in rows
        for order in ("ab", "ba")
    }

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            texts = tuple(text for _, text in _SECTION.findall(body["messages"][1]["content"]))
            row, order = recorded[texts]
            better = "first" if row["verdicts"][body["model"]][order] == order[0] else "second"
            content = json.dumps({"preference": {"reason": "Recorded.", "better": better}})
            choice = {"message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def run_cli(directory: str, *arguments: str) -> Any:
    env = {name: value for name, value in os.environ.items() if not name.startswith("EVALWORKS_")}
    command = [EVALWORKS, *arguments, "--format", "json"]
    process = subprocess.run(command, cwd=directory, env=env, capture_output=True, check=False)
    if not process.stdout:
        raise SystemExit(process.stderr.decode())
    return json.loads(process.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    with parser.parse_args().file.open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    expected_outcomes = {row["id"]: "loss" if row["gold"] == "a" else "win" for row in rows}
    with tempfile.TemporaryDirectory() as directory, serve_replay_judge(rows) as url:
        for side in ("output_a", "output_b"):
            cases = [{"id": row["id"], "input": row["input"], "output": row[side]} for row in rows]
            providers = {"replay": {"kind": "openai", "base_url": url}}
            suite = {"name": "pairwise", "providers": providers, "cases": cases}
            Path(directory, "suite.json").write_text(json.dumps(suite))
            run_cli(directory, "run", "suite.json")
        for judge in rows[0]["verdicts"]:
            flags = "--pairwise", "--judge", f"replay/{judge}", "--limit", str(len(rows))
            result = run_cli(directory, "compare", "previous", "latest", *flags)["pairwise"]
            correct_count = sum(
                case["outcome"] == expected_outcomes[case["id"]] for case in result["cases"]
            )
            print(
                f"{judge}: order consistency {1 - result['flip_rate']:.3f}, "
                f"{result['pairs']} pairs, {result['unjudged']} unjudged, {result['ties']} ties, "
                f"{correct_count} correct in both orders"
            )


if __name__ == "__main__":
    main()
