"""Fields that edit a stored value as text."""

import pytest
from django.forms import ValidationError

from dashboard.fields import KeyValueField


def test_key_value_field_accepts_json():
    assert KeyValueField().clean(' {"tier": ["a"]}') == {"tier": ["a"]}


def test_key_value_field_rejects_duplicate_key():
    with pytest.raises(ValidationError) as raised:
        KeyValueField().clean("tier: a\ntier: b")

    assert raised.value.code == "invalid_format"
