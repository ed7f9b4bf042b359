"""The form renderer and the static file storage."""

import zlib
from functools import cache
from pathlib import Path

from django.contrib.staticfiles import finders
from django.contrib.staticfiles.storage import StaticFilesStorage
from django.forms.renderers import TemplatesSetting


class FormRenderer(TemplatesSetting):
    form_template_name = "components/form.html"
    field_template_name = "components/field.html"


class VersionedStorage(StaticFilesStorage):
    """Adds a content hash to each URL, so that browsers can cache the file indefinitely."""

    def url(self, name: str | None) -> str:
        return super().url(name) + _build_version_query(name)


@cache
def _build_version_query(name: str) -> str:
    path = finders.find(name)
    return f"?v={zlib.crc32(Path(path).read_bytes()):08x}" if path else ""
