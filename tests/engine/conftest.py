import sys
from textwrap import dedent

import pytest


@pytest.fixture
def write_app(tmp_path, monkeypatch):
    """Return a function that writes app.py and returns the session arguments to run it."""
    monkeypatch.setenv("EVALWORKS_PYTHON", sys.executable)

    def write_source(source):
        (tmp_path / "app.py").write_text("import asyncio, os, sys, time\n" + dedent(source))
        return {"suite_directory": tmp_path}

    return write_source
