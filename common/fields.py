"""Model fields shared by the apps."""

from typing import Any

import orjson
from django.db import models


def to_json(value: Any) -> str:
    return orjson.dumps(value).decode()


class JsonText(models.Field):
    """JSON stored as text, because PostgreSQL's jsonb does not preserve key order."""

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_: Any) -> Any:
        return None if value is None else orjson.loads(value)

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None else to_json(value)
