"""The client that runs the `evalworks` command."""

import json
import os
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, cast

from evalworks.base import Client, EvalworksError, RunOverrides
from evalworks.reports import AssertionResult, Policy, PolicyResult, Report


class Local(Client):
    """Runs are stored in `home` (default ./.evalworks). `env` extends the environment."""

    def __init__(
        self,
        *,
        command: str = "evalworks",
        home: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._command = command
        self._env = {"EVALWORKS_SERVER": "", **(env or {})}
        if home is not None:
            self._env["EVALWORKS_HOME"] = os.fspath(home)

    def _run_suite(self, suite: str, overrides: RunOverrides, cancel: Event) -> Report:
        options = {name: value for name, value in overrides.items() if name != "metadata"}
        flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
        flags += [f"--filter={key}={value}" for key, value in overrides["metadata"].items()]
        data, stderr = self._run_command("run", "--format=json", *flags, "--", suite, cancel=cancel)
        if "matrix" in data:
            raise EvalworksError(f"{suite} has several targets. Choose one with `target`.")
        return Report(data, stderr)

    def evaluate(self, output: str, assertion: Mapping[str, Any], **case: Any) -> AssertionResult:
        request = json.dumps({"assertion": dict(assertion), "case": {"output": output, **case}})
        reply, _ = self._run_command("check", stdin=request)
        return cast(AssertionResult, reply["result"])

    def create_policy(self, suite: str, definition: Mapping[str, Any], note: str = "") -> Policy:
        return cast(
            Policy, self._run_policy_command(definition, "create", f"--note={note}", "--", suite)
        )

    def list_policies(self, suite: str) -> list[Policy]:
        return list(self._run_command("policy", "list", "--", suite)[0])

    def evaluate_policy(self, run_id: str, definition: Mapping[str, Any]) -> PolicyResult:
        return cast(PolicyResult, self._run_policy_command(definition, "evaluate", "--", run_id))

    def _run_policy_command(self, definition: Mapping[str, Any], *arguments: str) -> Any:
        with tempfile.TemporaryDirectory() as directory:
            file = Path(directory, "policy.json")
            file.write_text(json.dumps(dict(definition)))
            return self._run_command("policy", *arguments, str(file))[0]

    def _run_command(
        self, *arguments: str, stdin: str = "", cancel: Event | None = None
    ) -> tuple[Any, str]:
        """Return the command's parsed standard output and its standard error."""
        try:
            process = subprocess.Popen(
                [self._command, *arguments],
                env=os.environ | self._env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise EvalworksError(f"The command {self._command} cannot be run: {error}") from None
        with process:
            out, err = _wait_for_process(process, stdin.encode(), cancel or Event())
        stderr = err.decode(errors="replace").strip()
        try:
            return json.loads(out), stderr
        except ValueError:
            raise EvalworksError(stderr) from None


def _wait_for_process(
    process: "subprocess.Popen[bytes]", stdin: bytes, cancel: Event
) -> tuple[bytes, bytes]:
    if stdin:
        return process.communicate(stdin)
    while not cancel.is_set():
        with suppress(subprocess.TimeoutExpired):
            return process.communicate(timeout=0.2)
    # The command handles SIGTERM like Ctrl-C, and still writes its report.
    process.terminate()
    return process.communicate()
