from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from accounts.secrets import SecretDecryptionError, decrypt_secret, encrypt_secret
from engine.core.exceptions import InvalidInputError
from evals_project.boot import ensure_secret_key, read_or_create_key


@given(st.text())
def test_encryption_round_trips(text):
    assert decrypt_secret(encrypt_secret(text)) == text


def test_equal_secrets_have_different_ciphertexts():
    assert len({"sk-dummy", encrypt_secret("sk-dummy"), encrypt_secret("sk-dummy")}) == 3


def test_decryption_fails_with_another_secret_key(settings):
    ciphertext = encrypt_secret("sk-dummy")
    settings.SECRET_KEY = "y" * 50

    with pytest.raises(SecretDecryptionError, match="EVALWORKS_SECRET_KEY"):
        decrypt_secret(ciphertext)


def test_concurrent_processes_create_one_private_key_file(tmp_path):
    path = tmp_path / "secret_key"

    with ThreadPoolExecutor(8) as pool:
        keys = set(pool.map(read_or_create_key, [path] * 8))

    assert keys == {path.read_text().strip()}
    assert path.stat().st_mode & 0o777 == 0o600


def test_key_file_is_used_only_without_configured_key(settings, tmp_path):
    settings.EVALWORKS_HOME = tmp_path
    ensure_secret_key()
    assert not list(tmp_path.iterdir())

    settings.SECRET_KEY = ""
    ensure_secret_key()
    assert (tmp_path / "secret_key").read_text().strip() == settings.SECRET_KEY


def test_short_secret_key_is_rejected(settings):
    settings.SECRET_KEY = "changeme"

    with pytest.raises(InvalidInputError, match=r"EVALWORKS_SECRET_KEY.* 32 ") as raised:
        ensure_secret_key()

    assert raised.value.code == "secret_key_too_short"
