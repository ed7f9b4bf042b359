"""Users, one-time links, API tokens and failed sign-in attempts."""

from django.contrib.auth.models import AbstractUser
from django.db import models

from accounts.permissions import Role, get_role_rank


class User(AbstractUser):
    """A human user or an API token's identity. Never deleted, because history refers to it."""

    role = models.CharField(max_length=10, choices=Role, default=Role.VIEWER)
    is_token = models.BooleanField(default=False)

    class Meta:
        constraints = [
            models.CheckConstraint(condition=models.Q(role__in=Role.values), name="known_role")
        ]

    @property
    def principal(self) -> User:
        """The token's creator, or this user if it is human or a token created by the CLI."""
        return (self.token.creator or self) if self.is_token else self

    @property
    def principal_id(self) -> int:
        return (self.token.creator_id or self.pk) if self.is_token else self.pk

    @classmethod
    def normalize_username(cls, username: str) -> str:
        # Mobile keyboards capitalize the first letter, and "Sam" must not impersonate "sam".
        return super().normalize_username(username).lower()


class Link(models.Model):
    """A one-time link for setting a password. It is deleted when redeemed."""

    class Kind(models.TextChoices):
        SETUP = "setup"
        INVITATION = "invitation"
        RESET = "reset"

    kind = models.CharField(max_length=10, choices=Kind)
    digest = models.CharField(max_length=64, unique=True)
    # A reset link has `user`; the other kinds have the `role` of the account to create.
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="links")
    role = models.CharField(max_length=10, choices=Role, blank=True)
    note = models.CharField(max_length=100, blank=True)
    # Null if created by the CLI.
    creator = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")
    expires_at = models.DateTimeField()


class Token(models.Model):
    user = models.OneToOneField(User, models.PROTECT, related_name="token")
    name = models.CharField(max_length=100)
    digest = models.CharField(max_length=64, unique=True)
    # The token's first characters, displayed to identify it.
    hint = models.CharField(max_length=12)
    # Null if created by the CLI.
    creator = models.ForeignKey(User, models.PROTECT, null=True, blank=True, related_name="tokens")
    created_at = models.DateTimeField(auto_now_add=True)
    used_at = models.DateTimeField(null=True, blank=True)
    revoked_at = models.DateTimeField(null=True, blank=True)

    @property
    def role(self) -> str:
        """The lower of the token's assigned role and its creator's current role."""
        return min(self.user.role, (self.creator or self.user).role, key=get_role_rank)


class SignInAttempt(models.Model):
    """A recent unsuccessful sign-in. Hashed, because users mistype passwords as usernames."""

    username = models.CharField(max_length=64)
    address = models.CharField(max_length=64)
    at = models.DateTimeField(auto_now_add=True, db_index=True)
