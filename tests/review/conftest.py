import pytest


@pytest.fixture
def ana(transactional_db, user_factory):
    return user_factory("reviewer", "ana")


@pytest.fixture
def sam(transactional_db, user_factory):
    return user_factory("reviewer", "sam")


@pytest.fixture
def editor_user(transactional_db, user_factory):
    return user_factory("editor", "lead")
