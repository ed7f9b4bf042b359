"""Forms for sign-in, passwords, invitations and API tokens."""

from typing import Any

from django import forms
from django.contrib.auth import password_validation
from django.contrib.auth.forms import AuthenticationForm, UsernameField
from django.contrib.auth.validators import ASCIIUsernameValidator

from accounts import throttling
from accounts.models import User
from accounts.permissions import Role, get_role_rank
from accounts.services import MAX_TOKEN_NAME_CHARS


class SignInForm(AuthenticationForm):
    error_messages = {
        **AuthenticationForm.error_messages,
        "invalid_login": "That username and password do not match an active account.",
    }

    def clean_username(self) -> str:
        return User.normalize_username(self.cleaned_data["username"])

    def clean(self) -> dict[str, Any]:
        if self.errors:
            return self.cleaned_data
        assert self.request is not None
        attempt_key = {
            "username": self.cleaned_data["username"],
            "address": self.request.META.get("REMOTE_ADDR", ""),
        }
        if not throttling.allow_attempt(**attempt_key):
            raise forms.ValidationError(
                f"Too many failed attempts. Wait {throttling.WINDOW_MINUTES} minutes, "
                "or ask an admin for a reset link.",
                code="throttled",
            )
        cleaned_data = super().clean()
        throttling.clear_attempts(**attempt_key)
        return cleaned_data


def _build_password_field(label: str, autocomplete: str, help_text: str = "") -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": autocomplete})
    return forms.CharField(label=label, strip=False, widget=widget, help_text=help_text)


class NewPasswordForm(forms.Form):
    password = _build_password_field("New password", "new-password", "At least 10 characters.")
    repeat = _build_password_field("Repeat the password", "new-password")

    def __init__(self, *args: Any, user: User, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.user = user

    def clean_password(self) -> str:
        password: str = self.cleaned_data["password"]
        password_validation.validate_password(password, self.user)
        return password

    def clean_repeat(self) -> str:
        repeated_password: str = self.cleaned_data["repeat"]
        if self.cleaned_data.get("password", repeated_password) != repeated_password:
            raise forms.ValidationError("The two passwords differ.", code="password_mismatch")
        return repeated_password


class ChangePasswordForm(NewPasswordForm):
    current = _build_password_field("Current password", "current-password")
    field_order = ["current"]

    def clean_current(self) -> None:
        if not self.user.check_password(self.cleaned_data["current"]):
            raise forms.ValidationError(
                "That is not your current password.", code="password_incorrect"
            )


class NewAccountForm(NewPasswordForm):
    username = UsernameField(
        max_length=150,
        validators=[ASCIIUsernameValidator()],
        widget=forms.TextInput({"autofocus": True}),
        help_text="A short name or an email address. It is shown beside what you do.",
    )
    field_order = ["username"]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, user=User(), **kwargs)
        self.fields["password"].label = "Password"

    def clean_username(self) -> str:
        # Set on the unsaved user so that password validation can check similarity to it.
        self.user.username = User.normalize_username(self.cleaned_data["username"])
        if User.objects.filter(username=self.user.username).exists():
            raise forms.ValidationError(
                "That username is taken. Choose another.", code="username_taken"
            )
        return self.user.username


class RoleForm(forms.Form):
    role = forms.TypedChoiceField(choices=Role.choices, coerce=Role, initial=Role.VIEWER)


class InvitationForm(RoleForm):
    note = forms.CharField(label="Who is it for?", max_length=100, required=False)
    field_order = ["note"]


class TokenForm(forms.Form):
    name = forms.CharField(
        max_length=MAX_TOKEN_NAME_CHARS,
        widget=forms.TextInput({"placeholder": "What will use it?"}),
    )

    def __init__(self, *args: Any, creator: User, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choices = Role.choices[: get_role_rank(creator.role) + 1]
        self.fields["role"] = forms.TypedChoiceField(choices=choices, coerce=Role)
