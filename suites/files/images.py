"""Extraction of the images in raw cases: each is validated, spooled and replaced by a reference."""

import base64
import hashlib
import re
import sqlite3
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from engine.core.exceptions import FieldPath, InvalidInputError, InvalidValueError, Problem
from engine.core.images import (
    REFERENCE_PATTERN,
    REFERENCE_PREFIX,
    detect_media_type,
    get_image_source,
    list_images,
    may_have_image,
    replace_image_source,
)
from engine.core.limits import MAX_DEPTH, MAX_IMAGE_BYTES
from engine.core.text import format_quoted, sanitize_text, truncate_text
from suites.files.source import InputFile

_SUFFIXES = "png|jpe?g|gif|webp|bmp|tiff?|svg|heic|avif"
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# Deep in a JSON value, `{image: nginx}` is the application's data unless its source matches.
_LIKELY_SOURCE = re.compile(rf"(?is)data:image/.*|{REFERENCE_PREFIX}.*|(?!\w+://).*\.({_SUFFIXES})")
_IMAGE_CELL = re.compile(r"""\{\s*(["']?)image\1\s*:\s*(["']?)([^"{}]+?)\2\s*\}\s*""")
_DATA_HINT = "If the value is data and not an image, write it as JSON text in quotes."
_LIMIT = f"the limit of {MAX_IMAGE_BYTES // 10**6} MB"

# Returns the size of the stored image with a digest, or None if there is none.
ImageSizeGetter = Callable[[str], int | None]
_ImageVisitor = Callable[[str, FieldPath], str]


def parse_image_cell(cell: str) -> Any:
    """Parse a table cell that is `{image: SOURCE}`, and return any other `cell` as text."""
    match = cell.startswith("{") and _IMAGE_CELL.fullmatch(cell)
    return {"image": match[3]} if match and _LIKELY_SOURCE.fullmatch(match[3]) else cell


def has_image_like_data(value: Any) -> bool:
    """Return whether `value` has a mapping that seems to name an image, but is ordinary data."""
    if isinstance(value, str) or not may_have_image(value):
        return False
    if isinstance(value, list):
        return any(map(has_image_like_data, value))
    if REFERENCE_PATTERN.fullmatch(get_image_source(value) or ""):
        return False
    sources = (value.get("image"), value.get("image_url"))
    return (
        value.get("type") in ("image_url", "input_image")
        or (value.get("type") == "image" and "source" in value)
        or any(isinstance(source, str) and _LIKELY_SOURCE.fullmatch(source) for source in sources)
        or any(map(has_image_like_data, value.values()))
    )


def decode_data_url(url: str) -> bytes:
    """Return the image in `url`. Raise InvalidValueError if it is not a valid image."""
    header, _, data = url.partition(",")
    try:
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise ValueError(header)
        content = base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError:
        message = "Is not a base64 data URL, such as data:image/png;base64,iVBORw0KGgo…"
        raise InvalidValueError(message, code="invalid_image") from None
    return validate_image(content, "The data URL")


def validate_image(content: bytes, name: str) -> bytes:
    if len(content) > MAX_IMAGE_BYTES:
        message = f"{name} exceeds {_LIMIT} per image. Resize it."
        raise InvalidValueError(message, code="image_too_large", limit=MAX_IMAGE_BYTES)
    if not detect_media_type(content):
        message = f"{name} is not a PNG, JPEG, GIF or WebP image. Convert it."
        raise InvalidValueError(message, code="invalid_image")
    return content


def compute_image_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def list_image_digests(body: str) -> set[str]:
    """Return the digests of the images in the stored case `body`."""
    if REFERENCE_PREFIX not in body:
        return set()
    case = orjson.loads(body)
    values = [case.get("input"), *(case.get("vars") or {}).values()]
    values += [message["content"] for message in case.get("messages") or ()]
    values += [turn["user"] for turn in case.get("turns") or ()]
    return {reference.removeprefix(REFERENCE_PREFIX) for reference in list_images(values)}


class ImageSpool:
    """Images by digest, on disk."""

    @cached_property
    def _db(self) -> sqlite3.Connection:
        # An empty name makes SQLite use a temporary file that it deletes on close.
        db = sqlite3.connect("", check_same_thread=False)
        db.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE images (digest TEXT PRIMARY KEY, content BLOB);
        """)
        return db

    def close(self) -> None:
        if "_db" in vars(self):
            self._db.close()

    def add_image(self, content: bytes) -> str:
        digest = compute_image_digest(content)
        self._db.execute("INSERT OR IGNORE INTO images VALUES (?, ?)", (digest, content))
        return digest

    def iter_digests(self) -> Iterator[str]:
        return (digest for (digest,) in self._db.execute("SELECT digest FROM images"))

    def read_image(self, digest: str) -> bytes | None:
        row = self._db.execute("SELECT content FROM images WHERE digest = ?", (digest,)).fetchone()
        return row[0] if row else None

    async def load_image(self, digest: str) -> bytes | None:
        """The `image_loader` of a session that has no database."""
        return self.read_image(digest)


class ImageExtractor:
    """Moves images to `spool`. Only with `directory`, which is a local file's, is a path read."""

    def __init__(
        self, spool: ImageSpool, directory: Path | None, get_stored_size: ImageSizeGetter | None
    ) -> None:
        self._spool, self._directory, self._get_stored_size = spool, directory, get_stored_size
        self._problems: list[Problem] = []
        self._case_size = 0

    def extract_images(self, raw_case: dict[str, Any]) -> tuple[dict[str, Any], list[Problem]]:
        """Return `raw_case` with a reference for each image, and the problems of its images."""
        self._problems, self._case_size = [], 0
        return map_raw_images(raw_case, self._to_reference), self._problems

    def _to_reference(self, source: str, path: FieldPath) -> str:
        if self._case_size > MAX_IMAGE_BYTES:
            return ""
        try:
            digest, size = self._resolve_source(source)
        except InvalidValueError as error:
            self._problems.append(Problem.from_error(error, path))
            return ""
        self._case_size += size
        if self._case_size > MAX_IMAGE_BYTES:
            message = f"The images of the case together exceed {_LIMIT}. Resize or remove some."
            params = {"limit": MAX_IMAGE_BYTES}
            self._problems.append(Problem(message, path, code="image_too_large", params=params))
        return REFERENCE_PREFIX + digest

    def _resolve_source(self, source: str) -> tuple[str, int]:
        """Return the digest and the size of the image at `source`."""
        if reference := REFERENCE_PATTERN.fullmatch(source):
            if size := self._get_stored_size and self._get_stored_size(reference[1]):
                return reference[1], size
            message = "Refers to an image that is not stored here. Give the image itself."
            raise InvalidValueError(message, code="image_not_found")
        if source.startswith("data:"):
            content = decode_data_url(source)
        elif _URL.match(source):
            message = "Images are never fetched from a URL. Give a local file or a data URL."
            raise InvalidValueError(f"{message} {_DATA_HINT}", code="image_url_not_allowed")
        elif self._directory is None:
            message = "Only a local suite can name an image file. Give the image as a data URL."
            raise InvalidValueError(f"{message} {_DATA_HINT}", code="image_path_not_allowed")
        else:
            content = _read_image_file(self._directory / source.replace("\\", "/"))
        return self._spool.add_image(content), len(content)


def _read_image_file(path: Path) -> bytes:
    name = format_quoted(sanitize_text(str(path)), 300)
    try:
        with InputFile.from_path(path).open_binary() as stream:
            return validate_image(stream.read(MAX_IMAGE_BYTES + 1), name)
    except InvalidInputError as error:
        message = f"The image {name} cannot be read. {error.problems[0].message} {_DATA_HINT}"
        raise InvalidValueError(message, code="image_not_found") from None


def map_raw_images(raw_case: dict[str, Any], visit: _ImageVisitor) -> dict[str, Any]:
    """Return `raw_case` with the source of each image replaced with `visit(source, path)`."""
    changes: dict[str, Any] = {}
    if may_have_image(value := raw_case.get("input")):
        changes["input"] = _map_value(value, ("input",), visit)
    if isinstance(variables := raw_case.get("vars"), dict) and may_have_image(variables):
        changes["vars"] = {
            name: _map_value(value, ("vars", _to_path_step(name)), visit)
            for name, value in variables.items()
        }
    for field, key in (("messages", "content"), ("turns", "user")):
        if field in raw_case and isinstance(items := raw_case[field], list):
            changes[field] = [
                item | {key: _map_value(_to_parts(item[key]), (field, index, key), visit)}
                if isinstance(item, dict) and isinstance(item.get(key), (dict, list))
                else item
                for index, item in enumerate(items)
            ]
    return raw_case | changes if changes else raw_case


def _to_parts(content: dict[str, Any] | list[Any]) -> Any:
    """Convert text, `{image: SOURCE}` and Responses API parts to Chat Completions parts."""
    if isinstance(content, dict):
        return [_to_part(content)] if get_image_source(content) else content
    return [*map(_to_part, content)]


def _to_part(item: Any) -> Any:
    match item:
        case str(text) | {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"image_url": dict()}:
            return item
    if source := get_image_source(item):
        detail = {"detail": item["detail"]} if "detail" in item else {}
        return {"type": "image_url", "image_url": {"url": source, **detail}}
    return item


def _map_value(value: Any, path: FieldPath, visit: _ImageVisitor, is_nested: bool = False) -> Any:
    if not isinstance(value, dict | list) or len(path) > MAX_DEPTH:
        return value
    if isinstance(value, list):
        return [
            _map_value(item, (*path, index), visit, is_nested) for index, item in enumerate(value)
        ]
    source = get_image_source(value)
    if source is not None and (not is_nested or _LIKELY_SOURCE.fullmatch(source)):
        return replace_image_source(value, visit(source, path))
    return {
        key: _map_value(item, (*path, _to_path_step(key)), visit, is_nested=True)
        for key, item in value.items()
    }


def _to_path_step(key: object) -> str:
    return truncate_text(sanitize_text(str(key)))
