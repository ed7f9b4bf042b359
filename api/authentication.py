"""Authenticates API requests by token.

Only `Authorization: Bearer TOKEN` authenticates. Session cookies are ignored, so CSRF is not
possible.
"""

from drf_spectacular.extensions import OpenApiAuthenticationExtension
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from accounts.models import User
from accounts.services import authenticate_token


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[User, None]:
        scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationFailed(
                "Send the header `Authorization: Bearer TOKEN`. "
                "Create a token with `evalworks token create` or in the dashboard.",
                code="missing_token",
            )
        if user := authenticate_token(token):
            return user, None
        raise AuthenticationFailed(
            "The token is unknown or revoked. Create a new token.", code="invalid_token"
        )

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


class BearerScheme(OpenApiAuthenticationExtension):  # type: ignore[no-untyped-call]
    target_class = BearerAuthentication
    name = "token"

    def get_security_definition(self, auto_schema: object) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}
