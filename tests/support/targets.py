import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import uvloop

from engine.core.settings import Options
from engine.plan import Case, Plan, PlanSession
from tests.support.services import require_service


def fetch_answers(target, *cases, options=None, plan=None, **session_arguments):
    """Fetch the answers of `target` concurrently. Each case is an input or a dict of fields."""
    plan = Plan.model_validate({"target": target, **(plan or {})})
    options = Options.model_validate({"retry_backoff": 0, **(options or {})})
    cases = [
        Case.model_validate(
            {"id": f"c{n}", **(raw_case if isinstance(raw_case, dict) else {"input": raw_case})}
        )
        for n, raw_case in enumerate(cases, 1)
    ]

    async def run_session():
        async with PlanSession(plan, options, **session_arguments) as active_session:
            await plan.target.prepare_session(active_session)
            return await asyncio.gather(*(active_session.fetch_answer(case) for case in cases))

    # Use uvloop like the command does: it starts and watches processes differently from asyncio.
    return uvloop.run(run_session())


def require_python(version):
    """Return an interpreter of `version`, such as "3.9", from pyenv or PATH."""
    pyenv_root = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    candidates = [*pyenv_root.glob(f"versions/*/bin/{name}"), shutil.which(name)]
    # A pyenv shim is on PATH even if its version is not active, so run each candidate.
    usable = (
        str(path)
        for path in candidates
        if path and not subprocess.run([path, "-V"], capture_output=True).returncode
    )
    return require_service(next(usable, None), f"Python {version}", f"put {name} on PATH")


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
