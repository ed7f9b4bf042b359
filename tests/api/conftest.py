import pytest


@pytest.fixture
def editor(api_as):
    return api_as("editor")


@pytest.fixture
def admin(api_as):
    return api_as("admin")
