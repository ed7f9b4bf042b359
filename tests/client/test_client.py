"""The client, used from a project with its own Django settings and `policies` module."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import pytest

from accounts.permissions import Role
from accounts.services import create_token
from runs.models import Run
from tests.support.runs import build_live_suite, build_pass_rate_policy, build_recorded_suite
from tests.support.targets import require_python

ROOT = Path(__file__).parents[2]
SCRIPT, PYTEST_SCRIPT = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL
)


@pytest.fixture
def run_python(evalworks, tmp_path):
    (tmp_path / "policies.py").write_text("raise SystemExit('the wrong policies')")
    env = evalworks.env | {
        "PYTHONPATH": f"{ROOT / 'client/src'}:{tmp_path}",
        "PATH": f"{Path(sys.executable).parent}:{evalworks.env['PATH']}",
        "DJANGO_SETTINGS_MODULE": "their.settings",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def run_interpreter(*arguments, python=sys.executable, exit_code=0, **extra_env):
        command = [python, *arguments]
        process = subprocess.run(
            command, cwd=tmp_path, env=env | extra_env, capture_output=True, text=True
        )
        assert process.returncode == exit_code, process.stdout + process.stderr
        return process.stdout + process.stderr

    return run_interpreter


def test_documented_example_runs_locally_on_oldest_supported_python(run_python, evalworks):
    evalworks("init")

    no_django = "\nimport sys; assert 'django' not in sys.modules"
    output = run_python("-c", SCRIPT + no_django, python=require_python("3.10"))

    assert output == "1.0 ship_ready\n"


def test_documented_example_runs_on_server(run_python, evalworks, live_server):
    evalworks("init")
    token = create_token(name="client", role=Role.EDITOR)
    script = SCRIPT.replace("Local()", "Server()")

    output = run_python("-c", script, EVALWORKS_SERVER=live_server.url, EVALWORKS_TOKEN=token)

    assert output == "1.0 ship_ready\n"
    assert Run.objects.filter(created_by__isnull=False).count() == 2


def test_assert_passes_reports_gate_reasons(run_python, suite_file):
    suite_file(PYTEST_SCRIPT, "test_gate.py")
    suite_file(build_recorded_suite("yes", "no", policy=build_pass_rate_policy(0.9)), "suite.yaml")

    output = run_python("-m", "pytest", "-q", "test_gate.py", exit_code=1)

    assert "Rule rule-1 is failed: 0.5, minimum 0.9" in output
    assert "Case c2 is failed: contains" in output


def test_assert_passes_shows_target_traceback(run_python, suite_file):
    suite_file(PYTEST_SCRIPT, "test_gate.py")
    suite_file("def reply(input):\n    return {}['absent key']\n", "bot.py")
    suite_file(build_recorded_suite({}, target={"python": "bot:reply"}), "suite.yaml")

    output = run_python("-m", "pytest", "-q", "test_gate.py", exit_code=1)

    assert 'bot.py", line 2, in reply' in output
    assert "KeyError: 'absent key'" in output


def test_invalid_call_raises_with_cause(run_python, live_server):
    local = run_python("-c", "import evalworks; evalworks.Local().run('-nothing')", exit_code=1)
    script = f"import evalworks; evalworks.Server({live_server.url!r}, 'wrong').list_policies('a')"

    assert re.search(r'EvalworksError: Error: .*"-nothing"', local)
    assert "EvalworksError: HTTP 401" in run_python("-c", script, exit_code=1)


def test_cancelling_the_task_cancels_the_run(run_python, suite_file, http_server, tmp_path):
    async def handle_without_reply(request):
        (tmp_path / "requested").touch()
        await asyncio.sleep(600)

    suite_file(build_live_suite(http_server(handle_without_reply), "q"))
    script = """
import asyncio, os, evalworks
async def main():
    task = asyncio.create_task(evalworks.Local().arun("suite.json"))
    while not (os.path.exists("requested") or task.done()):
        await asyncio.sleep(0.05)
    task.cancel()
asyncio.run(main())
"""

    run_python("-c", script)

    assert Run.objects.get().state == "cancelled"
