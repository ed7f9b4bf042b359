"""Start-up loading that would otherwise delay the server's first request."""

from pathlib import Path

from django.template import Engine
from django.urls import reverse


def load_views_and_templates() -> None:
    """Import every view and compile every template, without querying the database."""
    reverse("home")
    engine = Engine.get_default()
    for directory in map(Path, engine.dirs):
        for path in directory.rglob("*.html"):
            engine.get_template(path.relative_to(directory).as_posix())
