"""Helpers for HTTP file uploads and downloads."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from django.core.files.uploadedfile import UploadedFile
from django.http import FileResponse


def build_download_response(
    name: str, write: Callable[[IO[bytes]], Any], content_type: str | None = None
) -> FileResponse:
    """Return an attachment that `write` fills through a temporary file.

    A slow client then holds no database cursor, and errors are raised before any byte is sent.
    """
    with ExitStack() as cleanup_on_error:
        write(file := cleanup_on_error.enter_context(tempfile.TemporaryFile()))
        cleanup_on_error.pop_all()
    file.seek(0)
    return FileResponse(file, as_attachment=True, filename=name, content_type=content_type)


@contextmanager
def ensure_upload_on_disk(file: UploadedFile[Any]) -> Iterator[Path]:
    if hasattr(file, "temporary_file_path"):
        yield Path(file.temporary_file_path())
        return
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory, "upload")).write_bytes(file.read())
        yield path
