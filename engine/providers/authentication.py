"""Sign-in to Bedrock, Vertex and Azure, each through its vendor's credential library."""

import asyncio
import time
from abc import ABC, abstractmethod
from datetime import UTC
from functools import cached_property
from typing import Any, NamedTuple

lazy import botocore.session
lazy import google.auth
lazy from azure.identity import DefaultAzureCredential
lazy from botocore.auth import SigV4Auth
lazy from botocore.awsrequest import AWSRequest
lazy from botocore.exceptions import NoCredentialsError
lazy from google.auth.transport.requests import Request as GoogleRequest

from engine.core.exceptions import StopRunError
from engine.core.text import format_quoted
from engine.providers.routing import Route
from engine.runtime.session import CallSession

_TIMEOUT_SECONDS = 120
# The lifetime assumed of credentials whose library reports no expiry.
_DEFAULT_LIFETIME_SECONDS = 60
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ENTRA_SCOPE = "https://cognitiveservices.azure.com/.default"


class _Grant(NamedTuple):
    """`expires_at` is a Unix time, or None if it is unknown."""

    secrets: list[str]
    expires_at: float | None


class _CredentialSource(ABC):
    """Wraps one library, which caches its credentials and renews them shortly before expiry."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._headers: dict[str, str] = {}

    @abstractmethod
    def refresh_credentials(self) -> _Grant:
        """Ask the library for current credentials. This blocks, so it runs in a thread."""

    def build_headers(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        return self._headers


class _AwsSource(_CredentialSource):
    def __init__(self, route: Route) -> None:
        super().__init__(route)
        assert route.cloud is not None
        self._region = route.cloud.get_region(route.settings, route.url)

    @cached_property
    def _credentials(self) -> Any:
        session = botocore.session.Session(profile=self._route.settings.profile)
        # STS and SSO clients need a region, and botocore does not read AWS_REGION.
        if session.get_config_variable("region") is None:
            session.set_config_variable("region", self._region)
        if (credentials := session.get_credentials()) is None:
            raise NoCredentialsError
        return credentials

    def refresh_credentials(self) -> _Grant:
        frozen = self._credentials.get_frozen_credentials()
        self._signer = SigV4Auth(frozen, "bedrock", self._region)
        return _Grant([frozen.access_key, frozen.secret_key, frozen.token], None)

    def build_headers(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        request = AWSRequest(method, url, data=body)
        self._signer.add_auth(request)
        return dict(request.headers)


class _GoogleSource(_CredentialSource):
    @cached_property
    def _credentials(self) -> Any:
        return google.auth.default(scopes=[_GOOGLE_SCOPE])[0]

    def refresh_credentials(self) -> _Grant:
        credentials = self._credentials
        if not credentials.valid:
            credentials.refresh(GoogleRequest())
        headers: dict[str, str] = {}
        # This also adds the quota project.
        credentials.apply(headers)
        self._headers, expiry = headers, credentials.expiry
        return _Grant([credentials.token], expiry and expiry.replace(tzinfo=UTC).timestamp())


class _EntraSource(_CredentialSource):
    @cached_property
    def _credential(self) -> DefaultAzureCredential:
        return DefaultAzureCredential()

    def refresh_credentials(self) -> _Grant:
        token = self._credential.get_token_info(_ENTRA_SCOPE)
        self._headers = {"Authorization": f"Bearer {token.token}"}
        return _Grant([token.token], token.expires_on)


_SOURCES: dict[str, type[_CredentialSource]] = {
    "bedrock": _AwsSource,
    "vertex": _GoogleSource,
    "azure": _EntraSource,
}


class SignIn:
    """One provider's cloud credentials, fetched at the first call and renewed before expiry."""

    def __init__(self, route: Route, session: CallSession) -> None:
        assert route.cloud is not None
        self._provider, self._cloud, self._session = route.provider, route.cloud, session
        self._source = _SOURCES[route.cloud.name](route)
        self._lock = asyncio.Lock()
        self._refresh_at = 0.0
        self._refresh_count = 0
        # Earlier tokens are included, because a call in flight may have sent one.
        self.secrets: set[str] = set()

    async def build_headers(self, method: str, url: str, body: bytes | None) -> dict[str, str]:
        """Return the headers that authorize a request, or stop the run and raise StopRunError."""
        # Not the monotonic clock: a token also expires while the machine sleeps.
        if time.time() >= self._refresh_at:
            refresh_count = self._refresh_count
            async with self._lock:
                self._session.check_not_stopped()
                if refresh_count == self._refresh_count:
                    await self._refresh_credentials()
        return self._source.build_headers(method, url, body)

    async def _refresh_credentials(self) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                grant = await asyncio.to_thread(self._source.refresh_credentials)
        # The libraries' errors have no common base class, and they read users' files and programs.
        except Exception as error:
            error_name = type(error).__name__
            message = (
                f"The provider {format_quoted(self._provider)} could not sign in to "
                f"{self._cloud.label} ({error_name}). {self._cloud.sign_in_hint}"
            )
            stop = StopRunError("sign_in_failed", message, detail=f"{error_name}: {error}")
            self._session.stop_run(stop)
            raise stop from None
        for secret in set(filter(None, grant.secrets)) - self.secrets:
            self._session.register_secret(secret)
            self.secrets.add(secret)
        now = time.time()
        lifetime = grant.expires_at - now if grant.expires_at else _DEFAULT_LIFETIME_SECONDS
        # Halving the remaining lifetime reaches the library's renewal window before the expiry.
        self._refresh_at = now + lifetime / 2
        self._refresh_count += 1
