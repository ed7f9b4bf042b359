"""Standard streams that tolerate a broken pipe, for the command and its child processes.

Children load this in the user's interpreter, so it uses only the standard library and Python 3.9.
"""

from __future__ import annotations

import io
import os
import sys
from typing import Any


class _PipeWriter(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except ConnectionError:
            # The reader, such as `head`, has exited. Redirecting the descriptor also protects
            # code that writes to it directly, and processes started later.
            _redirect_to_null(self.fileno())
            return len(data)


def _redirect_to_null(descriptor: int) -> None:
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    if null_descriptor != descriptor:
        os.dup2(null_descriptor, descriptor)
        os.close(null_descriptor)
    os.set_inheritable(descriptor, True)


def ignore_broken_pipes() -> None:
    """Make sys.stdout and sys.stderr discard output that has no reader, instead of raising."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name)
        if stream is None:
            # The process was started with this descriptor closed.
            _redirect_to_null(descriptor)
            stream = io.TextIOWrapper(io.BytesIO(), "utf-8")
        if not stream.isatty():
            writer = _PipeWriter(descriptor, "w", closefd=False)
            replacement = io.TextIOWrapper(
                io.BufferedWriter(writer),
                encoding=stream.encoding,
                errors=stream.errors,
                line_buffering=stream.line_buffering or stream.write_through,
            )
            setattr(sys, name, replacement)
