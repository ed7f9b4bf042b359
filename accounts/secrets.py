"""Secrets at rest: encrypted if they must be read back, otherwise hashed."""

import base64
import hashlib

from django.utils.crypto import salted_hmac
lazy from cryptography.fernet import Fernet, InvalidToken


class SecretDecryptionError(Exception):
    """The ciphertext was encrypted with another SECRET_KEY or has been modified."""


def encrypt_secret(plaintext: str) -> str:
    return create_cipher().encrypt(plaintext.encode()).decode()


def decrypt_secret(ciphertext: str) -> str:
    try:
        return create_cipher().decrypt(ciphertext.encode()).decode()
    except InvalidToken:
        raise SecretDecryptionError(
            "A stored key cannot be decrypted with this secret key. Set the same "
            "EVALWORKS_SECRET_KEY on every server and worker, or enter the key again."
        ) from None


def can_decrypt_secret(ciphertext: str) -> bool:
    try:
        decrypt_secret(ciphertext)
    except SecretDecryptionError:
        return False
    return True


def hash_secret(secret: str) -> str:
    """Hash `secret` without a salt or stretching, which is safe only for long random values."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_cipher(purpose: str = "stored keys") -> Fernet:
    """Return a Fernet cipher whose key is derived from SECRET_KEY and `purpose`."""
    key = salted_hmac("accounts.secrets", purpose, algorithm="sha256").digest()
    return Fernet(base64.urlsafe_b64encode(key))
