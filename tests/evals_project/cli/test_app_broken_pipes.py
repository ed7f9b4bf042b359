import os

import pytest

from tests.support.runs import build_recorded_suite

PRINTING_TARGET = "def reply(input):\n    print('debugging')\n    return 'yes'\n"


@pytest.fixture
def get_exit_code(evalworks):
    """Run a command whose standard output and standard error have no reader."""
    read_end, write_end = os.pipe()
    os.close(read_end)
    yield lambda *arguments: evalworks.start_process(
        *arguments, stdout=write_end, stderr=write_end
    ).wait()
    os.close(write_end)


def test_broken_pipe_does_not_change_exit_code(get_exit_code, suite_file):
    suite_file(PRINTING_TARGET, "bot.py")
    suite = suite_file(build_recorded_suite({}, target={"python": "bot:reply"}))

    assert get_exit_code("run", suite, "--format", "json", "--out", "/dev/stdout") == 0
    assert get_exit_code("runs") == 0
    assert get_exit_code("--help") == 0
    assert get_exit_code("no-such-command") == 2


def test_closed_descriptors_do_not_change_exit_code(evalworks):
    assert evalworks.start_process("--version", preexec_fn=lambda: os.closerange(1, 3)).wait() == 0
