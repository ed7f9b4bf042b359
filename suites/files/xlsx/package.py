"""A workbook's ZIP archive and its XML parts."""

import posixpath
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from xml.parsers import expat

from engine.core.exceptions import InvalidInputError, Problem
from engine.core.limits import MAX_DEPTH, MAX_FIELD_CHARS, MAX_FILE_BYTES
from suites.files.source import FIELD_TOO_LONG_PROBLEM, TOO_DEEP_PROBLEM, InputFile

Attributes = dict[str, str]

_READ_BLOCK_SIZE = 1 << 16
# Real sheets compress about 10:1, or about 100:1 with long repeated text.
_MAX_COMPRESSION_RATIO = 200
_RATIO_CHECK_MIN_BYTES = 20_000_000
_MAX_METADATA_PART_BYTES = 20_000_000
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    expat.ExpatError,
    EOFError,
    OSError,
    RuntimeError,
)
_CONTENT_ERRORS = (LookupError, ValueError, ArithmeticError, struct.error)
_UNREADABLE_PROBLEM = Problem(
    "Is not a readable .xlsx workbook. It may be damaged, protected by a password, or another "
    "format renamed. Save it again as .xlsx or CSV.",
    code="invalid_workbook",
)


@contextmanager
def open_package(source: InputFile) -> Iterator[Package]:
    with source.open_binary() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                yield Package(source, archive)
        except (*_CORRUPTION_ERRORS, *_CONTENT_ERRORS):
            raise source.build_error(_UNREADABLE_PROBLEM) from None


class Package:
    def __init__(self, source: InputFile, archive: zipfile.ZipFile) -> None:
        self.source, self._archive = source, archive
        parts = archive.infolist()
        self._parts = {part.filename.replace("\\", "/").lower(): part for part in parts}
        # For stored and deflated parts, zipfile never returns more than the declared size.
        if any(
            zip_info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
            for zip_info in parts
        ):
            raise source.build_error(_UNREADABLE_PROBLEM)
        uncompressed_size = sum(part.file_size for part in parts)
        if uncompressed_size > MAX_FILE_BYTES:
            raise self.build_size_error()
        if uncompressed_size > max(_RATIO_CHECK_MIN_BYTES, _MAX_COMPRESSION_RATIO * source.size):
            message = f"The compression ratio exceeds {_MAX_COMPRESSION_RATIO}:1. Save it as CSV."
            raise source.build_error(message, code="compression_ratio")

    def build_size_error(self) -> InvalidInputError:
        message = "Exceeds the limit of 1 GB per file when uncompressed. Split it."
        return self.source.build_error(message, code="file_too_large", limit=MAX_FILE_BYTES)

    def get_part_size(self, part: str) -> int:
        return self._parts[part.lower()].file_size

    def iter_blocks(self, part: str) -> Iterator[bytes]:
        with self._archive.open(self._parts[part.lower()]) as stream:
            while block := stream.read(_READ_BLOCK_SIZE):
                yield block

    def parse_part(
        self,
        part: str,
        on_start: Callable[[str, Attributes], None],
        on_end: Callable[[str], None] | None = None,
        on_text: Callable[[str], None] | None = None,
    ) -> Iterator[None]:
        """Parse `part`, passing unprefixed element names to the handlers.

        Yield after each block.
        """
        depth = parsed_bytes = 0

        def handle_start(name: str, attributes: Attributes) -> None:
            nonlocal depth
            depth += 1
            on_start(name.rpartition(":")[2] if ":" in name else name, attributes)

        def handle_end(name: str) -> None:
            nonlocal depth
            depth -= 1
            if on_end:
                on_end(name.rpartition(":")[2] if ":" in name else name)

        def reject_doctype(*_: object) -> None:
            # Workbooks have no DOCTYPE, and its entities could expand without bound.
            raise self.source.build_error(_UNREADABLE_PROBLEM)

        parser = expat.ParserCreate(intern=None)
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = handle_start, handle_end
        parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = on_text, reject_doctype
        for block in self.iter_blocks(part):
            parser.Parse(block)
            parsed_bytes += len(block)
            if depth > MAX_DEPTH:
                raise self.source.build_error(TOO_DEEP_PROBLEM)
            if parsed_bytes - parser.CurrentByteIndex > MAX_FIELD_CHARS:
                raise self.source.build_error(FIELD_TOO_LONG_PROBLEM)
            yield
        parser.Parse(b"", True)
        yield

    def read_elements(self, part: str, *names: str) -> list[tuple[str, Attributes]]:
        """Return the elements called `names` from a small metadata part."""
        if self.get_part_size(part) > _MAX_METADATA_PART_BYTES:
            message = "Has over 20 MB of styles or names. Save it as CSV."
            raise self.source.build_error(message, code="styles_too_large")
        elements = []

        def collect_element(name: str, attributes: Attributes) -> None:
            if name in names:
                elements.append(
                    (name, {key.rpartition(":")[2]: value for key, value in attributes.items()})
                )

        for _ in self.parse_part(part, collect_element):
            pass
        return elements

    def read_relationships(self, part: str) -> dict[str, tuple[str, str]]:
        """Return the parts that `part` references, as {id: (type, path)}."""
        directory, name = posixpath.split(part)
        relationships = {}
        for _, relationship in self.read_elements(
            posixpath.join(directory, f"_rels/{name}.rels"), "Relationship"
        ):
            path = posixpath.normpath(posixpath.join(directory, relationship["Target"])).lstrip("/")
            relationships[relationship["Id"]] = (relationship["Type"].rpartition("/")[2], path)
        return relationships
