"""The /healthz view."""

from unittest.mock import Mock

from django.db import OperationalError

from accounts.models import User


def test_database_error_returns_503_without_its_message(client, db, monkeypatch, caplog):
    monkeypatch.setattr(User.objects, "exists", Mock(side_effect=OperationalError("hunter2")))

    response = client.get("/healthz")

    assert (response.status_code, response.json()["database"]) == (503, "unavailable")
    assert "hunter2" not in response.text + caplog.text
