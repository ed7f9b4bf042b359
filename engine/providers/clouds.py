"""The endpoints of Bedrock, Vertex and Azure, and how to sign in to each.

Nothing here resolves credentials or opens a connection, so pages may call it.
"""

import os
import re
from importlib.util import find_spec
from typing import ClassVar
from urllib.parse import urlsplit

lazy import botocore.session
lazy from botocore.exceptions import BotoCoreError

from engine.core.exceptions import UnavailableError
from engine.providers.settings import PROJECT_PATTERN, REGION_PATTERN, Provider

# The price list has the rates of these AWS regions. Only Claude's apply in the others too.
_LIST_PRICE_AWS_REGIONS = ("us-east-1", "us-east-2", "us-west-2")
# The price list has Vertex's global rates. Later models cost more at a regional endpoint.
_SINGLE_RATE_VERTEX_MODELS = r"gemini-[12]\.|claude-3|claude-(opus|sonnet)-4(-1)?(@|$)"


def read_env_variable(name: str | None) -> str:
    return os.environ.get(name, "").strip() if name else ""


def _read_setting(value: str | None, variables: tuple[str, ...], pattern: str) -> str | None:
    """Return the provider's `value`, or else that of the first of `variables` that is set."""
    for variable in () if value else variables:
        if value := read_env_variable(variable):
            if not re.fullmatch(pattern, value):
                message = f"{variable} is not a valid region or project ID. Correct its value."
                raise UnavailableError("provider_not_found", message)
            break
    return value or None


def _build_unset_error(kind: str, setting: str, variable: str) -> UnavailableError:
    message = f"The {kind} API needs a {setting}. Set {variable}, or the provider's {setting}."
    return UnavailableError("provider_not_found", message)


class Cloud:
    """`name` is also the provider's kind and the extra that installs the `library` module."""

    name: ClassVar[str]
    label: ClassVar[str]
    library: ClassVar[str]
    # Only the model API's hosts: other hosts in a cloud's domain belong to its customers.
    host_pattern: ClassVar[str]
    # The variable that each setting without a default falls back to.
    required_variables: ClassVar[dict[str, str]] = {}
    sign_in_hint: ClassVar[str]
    rejection_hint: ClassVar[str]

    def build_default_url(self, provider: Provider) -> str | None:
        return None

    def complete_base_url(self, provider: Provider, base_url: str) -> str:
        """Return `base_url` with any path that `provider`'s settings add."""
        return base_url

    def get_region(self, provider: Provider, url: str = "") -> str:
        """Return the region of calls to `url`. Raise UnavailableError if one is required."""
        return ""

    def owns_url(self, url: str) -> bool:
        return urlsplit(url).scheme == "https" and self._match_host(url) is not None

    def _match_host(self, url: str) -> re.Match[str] | None:
        return re.fullmatch(self.host_pattern, urlsplit(url).hostname or "")

    def has_list_price(self, url: str, model: str) -> bool:
        """Return whether the listed price of `model` applies in the region of `url`."""
        return True

    def find_missing_extra(self) -> str | None:
        """Return the install command as a sentence if `library` is missing, otherwise None."""
        try:
            is_installed = find_spec(self.library) is not None
        except ModuleNotFoundError:
            is_installed = False
        if is_installed:
            return None
        return (
            f"Run `uv tool install '.[{self.name}]'` in your clone, or "
            f"`pip install 'evalworks[{self.name}]'` in its virtual environment."
        )


class Aws(Cloud):
    name, label, library = "bedrock", "AWS", "botocore"
    host_pattern = (
        rf"(?:[a-z0-9-]+\.)?bedrock-runtime(?:-fips)?\.({REGION_PATTERN})"
        r"\.(?:(?:vpce\.)?amazonaws\.com|api\.aws)"
    )
    required_variables = {"region": "AWS_REGION"}
    sign_in_hint = (
        "Run `aws sso login`, or set AWS_PROFILE, AWS_BEARER_TOKEN_BEDROCK, or "
        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    )
    rejection_hint = (
        "Check that the AWS credentials have not expired, and that they allow "
        "bedrock:InvokeModel and bedrock:InvokeModelWithResponseStream for this model."
    )

    def build_default_url(self, provider: Provider) -> str:
        return f"https://bedrock-runtime.{self.get_region(provider)}.amazonaws.com"

    def get_region(self, provider: Provider, url: str = "") -> str:
        host_match = self._match_host(url)
        region = provider.region or (host_match[1] if host_match else None)
        if region := _read_setting(region, ("AWS_REGION", "AWS_DEFAULT_REGION"), REGION_PATTERN):
            return region
        if not self.find_missing_extra() and (region := self._read_profile_region(provider)):
            return region
        raise _build_unset_error("Bedrock", "region", "AWS_REGION")

    def _read_profile_region(self, provider: Provider) -> str | None:
        try:
            session = botocore.session.Session(profile=provider.profile)
            region = str(session.get_scoped_config().get("region"))
        except BotoCoreError as error:
            message = (
                f"The AWS profile could not be read ({type(error).__name__}). "
                "Check AWS_PROFILE, the provider's profile and the AWS config file."
            )
            raise UnavailableError("provider_not_found", message) from None
        return region if re.fullmatch(REGION_PATTERN, region) else None

    def has_list_price(self, url: str, model: str) -> bool:
        host_match = self._match_host(url)
        if host_match is None or host_match[1] in _LIST_PRICE_AWS_REGIONS:
            return True
        return "anthropic." in model and not host_match[1].startswith("us-gov-")


class GoogleCloud(Cloud):
    name, label, library = "vertex", "Google Cloud", "google.auth"
    host_pattern = (
        rf"(?:({REGION_PATTERN})-)?aiplatform"
        rf"(?:\.({REGION_PATTERN})\.rep|-[a-z0-9]+\.p)?\.googleapis\.com"
    )
    required_variables = {"project": "GOOGLE_CLOUD_PROJECT"}
    sign_in_hint = (
        "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
    )
    rejection_hint = (
        "Check that the project has the Vertex AI API enabled, and that the account has the role "
        "roles/aiplatform.user."
    )

    def build_default_url(self, provider: Provider) -> str:
        match self.get_region(provider):
            case "global":
                return "https://aiplatform.googleapis.com"
            case "us" | "eu" as multi_region:
                return f"https://aiplatform.{multi_region}.rep.googleapis.com"
            case region:
                return f"https://{region}-aiplatform.googleapis.com"

    def complete_base_url(self, provider: Provider, base_url: str) -> str:
        parts = urlsplit(base_url)
        if "/projects/" in parts.path:
            return base_url
        project = _read_setting(provider.project, ("GOOGLE_CLOUD_PROJECT",), PROJECT_PATTERN)
        if project is None:
            raise _build_unset_error("Vertex", "project", "GOOGLE_CLOUD_PROJECT")
        path = parts.path.rstrip("/")
        path += "" if re.search(r"/v\d\w*$", path) else "/v1"
        path += f"/projects/{project}/locations/{self.get_region(provider, base_url)}"
        return parts._replace(path=path).geturl()

    def get_region(self, provider: Provider, url: str = "") -> str:
        host_match = self._match_host(url)
        region = provider.region or (host_match and (host_match[1] or host_match[2]))
        return _read_setting(region, ("GOOGLE_CLOUD_LOCATION",), REGION_PATTERN) or "global"

    def has_list_price(self, url: str, model: str) -> bool:
        is_global = urlsplit(url).path.rstrip("/").endswith("/locations/global")
        return is_global or re.search(_SINGLE_RATE_VERTEX_MODELS, model) is not None


class Entra(Cloud):
    name, label, library = "azure", "Entra ID", "azure.identity"
    host_pattern = r".+\.(?:openai|cognitiveservices|services\.ai)\.azure\.com"
    sign_in_hint = (
        "Run `az login`, or set AZURE_OPENAI_API_KEY, or AZURE_TENANT_ID, AZURE_CLIENT_ID and "
        "AZURE_CLIENT_SECRET."
    )
    rejection_hint = (
        "Check that the identity has the role Cognitive Services OpenAI User on the resource."
    )


CLOUDS: dict[str, Cloud] = {cloud.name: cloud for cloud in (Aws(), GoogleCloud(), Entra())}
