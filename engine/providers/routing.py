"""Resolution of a "provider/model" reference to a URL and credentials, without network access."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlsplit

from engine.core.credentials import (
    MIN_MASKED_CHARS,
    UnsetVariableError,
    get_variable_values,
    is_secret_name,
    iter_variable_secrets,
    resolve_variables,
)
from engine.core.exceptions import Error, UnavailableError
from engine.core.text import format_quoted, suggest_closest
from engine.core.usage import Usage
from engine.providers.base import Vendor
from engine.providers.clouds import CLOUDS, Cloud, read_env_variable
from engine.providers.pricing import Pricing
from engine.providers.settings import Limits, Provider, validate_base_url
from engine.providers.vendors import VENDORS, ollama, vertex
lazy from engine.providers.vendors.responses import RESPONSES_VENDORS


class Credentials(NamedTuple):
    """The fields of a Route that authorize its calls."""

    key: str | None
    key_hint: str
    needs_key: bool
    cloud: Cloud | None = None
    has_auth_header: bool = False


@dataclass(frozen=True)
class Route:
    provider: str
    model: str
    vendor: Vendor
    url: str
    pricing: Pricing
    limits: Limits | None
    key: str | None = field(repr=False)
    # The hint shown when the key is missing or rejected.
    key_hint: str
    needs_key: bool
    settings: Provider = field(default_factory=Provider)
    # The cloud to sign in to, or None if calls send `key` or no credentials.
    cloud: Cloud | None = None
    # Whether the provider's `headers` replace the API key.
    has_auth_header: bool = False
    # If Responses is only the default API, the route of requests that require Chat Completions.
    chat_route: Route | None = None

    def resolve_headers(self) -> dict[str, str]:
        """Return the provider's `headers`. Raise UnsetVariableError if a variable is unset."""
        return {name: resolve_variables(value) for name, value in self.settings.headers.items()}

    def list_credentials(self) -> list[str]:
        """List the key and the header values that an answer must not contain."""
        return [self.key or "", *iter_variable_secrets(self.settings.headers.items())]

    def list_masked_values(self) -> list[str]:
        """List the values to mask in logs, which include every variable of the headers."""
        values = get_variable_values(" ".join(self.settings.headers.values())).values()
        secrets = [*iter_variable_secrets(self.settings.headers.items()), *values]
        return [self.key or "", *(value for value in secrets if len(value) >= MIN_MASKED_CHARS)]

    @cached_property
    def identity_headers(self) -> tuple[tuple[str, str], ...]:
        """The headers that may change a reply, as by selecting a tenant, in a canonical form.

        A credential is left unresolved: rotating it changes no reply, but another variable may.
        """
        headers = (
            (name.lower(), value if is_secret_name(name) else resolve_variables(value))
            for name, value in self.settings.headers.items()
        )
        return tuple(sorted(headers))


@dataclass(frozen=True)
class ModelStatus:
    """A model's availability and pricing.

    `error` is the reason it cannot be called. `pricing` is still set if only the key is at fault.
    """

    error: Error | None
    pricing: Pricing | None

    @property
    def is_priced(self) -> bool:
        return self.pricing is not None and self.pricing.is_priced

    def apply_cost(self, usage: Usage) -> Usage:
        return self.pricing.apply_cost(usage) if self.pricing else usage


def get_model_status(
    reference: str, providers: Mapping[str, Provider], keys: Mapping[str, str] = {}
) -> ModelStatus:
    """Return the model's status, for warnings and dry runs. The price list loads lazily."""
    route = None
    try:
        route = _build_route(reference, providers, keys)
        _check_key(route)
    except UnavailableError as unavailable:
        return ModelStatus(unavailable.error, route.pricing if route else None)
    return ModelStatus(None, route.pricing)


def resolve_route(
    reference: str, providers: Mapping[str, Provider], keys: Mapping[str, str] = {}
) -> Route:
    """Return the route for `reference`. Raise if its provider or key is unavailable."""
    route = _build_route(reference, providers, keys)
    _check_key(route)
    return route


def is_responses_model(reference: str, providers: Mapping[str, Provider]) -> bool:
    """Return whether `reference` resolves to the Responses API. It needs no key."""
    try:
        return _build_route(reference, providers, {}).vendor in RESPONSES_VENDORS.values()
    except UnavailableError:
        return False


def _build_route(
    reference: str, providers: Mapping[str, Provider], keys: Mapping[str, str]
) -> Route:
    name, model = _split_reference(reference, providers)
    provider = providers.get(name) or Provider()
    vendor = _get_vendor(name, provider)
    if vendor.name == "vertex":
        if "locations/" in model:
            raise _build_not_found_error(
                f"Remove the project and location from {format_quoted(reference)}. "
                "Set them as the provider's project and region."
            )
        vendor = vertex.get_vertex_vendor(model)
    cloud = CLOUDS.get(vendor.name)
    base_url = provider.base_url or _get_default_url(name, provider, vendor)
    if cloud:
        base_url = cloud.complete_base_url(provider, base_url)
    url_parts = urlsplit(base_url)
    credentials = select_credentials(name, provider, keys)
    chat_route = None
    if url_parts.port == ollama.PORT:
        # Use Ollama's native API, because its compatibility APIs silently truncate long prompts.
        vendor = VENDORS["ollama"]
    elif _uses_responses_api(provider, vendor, base_url):
        vendor = RESPONSES_VENDORS[vendor.name]
        if provider.api is None:
            chat_provider = provider.model_copy(update={"api": "chat"})
            chat_route = _build_route(reference, {name: chat_provider}, keys)
    # A private endpoint of Bedrock or Vertex has the same prices as the public one.
    has_list_prices = _is_default_url(provider, vendor) or (
        cloud is not None and cloud.name != "azure" and cloud.owns_url(base_url)
    )
    if cloud and not cloud.has_list_price(base_url, model):
        has_list_prices = False
    return Route(
        provider=name,
        model=model,
        vendor=vendor,
        url=url_parts._replace(path=vendor.build_path(url_parts.path.rstrip("/"), model)).geturl(),
        pricing=Pricing(vendor, model, provider.get_prices(model), use_list_prices=has_list_prices),
        limits=provider.limits if provider.limits and provider.limits != Limits() else None,
        settings=provider,
        chat_route=chat_route,
        **credentials._asdict(),
    )


def select_credentials(name: str, provider: Provider, keys: Mapping[str, str]) -> Credentials:
    """Choose between a key, the provider's headers and cloud sign-in, without signing in."""
    vendor = VENDORS[provider.get_kind(name)]
    is_default_url, cloud = _is_default_url(provider, vendor), CLOUDS.get(vendor.name)
    has_auth_header = _has_auth_header(provider, vendor)
    default_variables = vendor.key_envs if is_default_url and not has_auth_header else ()
    key, key_hint = _get_key_and_hint(name, provider, default_variables, keys)
    has_own_credentials = key or provider.api_key_env or has_auth_header
    if cloud and provider.sign_in is not False:
        is_cloud_url = provider.base_url is None or cloud.owns_url(provider.base_url)
        if provider.sign_in or (is_cloud_url and not has_own_credentials):
            return Credentials(None, cloud.rejection_hint, needs_key=False, cloud=cloud)
        if not has_own_credentials:
            key_hint += f" To send {cloud.label} credentials to it, set sign_in: true."
    if has_auth_header and provider.api_key_env is None:
        return Credentials(key, "Check its headers.", needs_key=False, has_auth_header=True)
    needs_key = provider.api_key_env is not None or (is_default_url and vendor.needs_key)
    return Credentials(key, key_hint, needs_key)


def _uses_responses_api(provider: Provider, vendor: Vendor, base_url: str) -> bool:
    if provider.api is None:
        return vendor.name == "openai" and _is_vendor_origin(base_url, vendor)
    return provider.api == "responses"


def _is_default_url(provider: Provider, vendor: Vendor) -> bool:
    return provider.base_url is None or _is_vendor_origin(provider.base_url, vendor)


def _has_auth_header(provider: Provider, vendor: Vendor) -> bool:
    if not provider.headers:
        return False
    key_headers = vendor.build_headers("key").keys() - vendor.build_headers(None).keys()
    auth_names = {"authorization", *map(str.lower, key_headers)}
    return not auth_names.isdisjoint(map(str.lower, provider.headers))


def _build_not_found_error(message: str) -> UnavailableError:
    return UnavailableError("provider_not_found", message)


def _split_reference(reference: str, providers: Mapping[str, Provider]) -> tuple[str, str]:
    name, _, model = (part.strip() for part in reference.partition("/"))
    if not name or not model:
        raise _build_not_found_error(
            f"Write {format_quoted(reference)} as provider/model, such as openai/gpt-6-luna."
        )
    if name not in providers and name not in VENDORS:
        known_names = list(dict.fromkeys([*providers, *VENDORS]))
        raise _build_not_found_error(
            f"There is no provider {format_quoted(name)}.{suggest_closest(name, known_names)} "
            "Define it under `providers` in a suite file, register it in Settings > Providers, "
            f"or use one of: {', '.join(known_names)}."
        )
    return name, model


def _get_vendor(name: str, provider: Provider) -> Vendor:
    if not (provider.kind or provider.base_url or name in VENDORS):
        raise _build_not_found_error(
            f"Set kind or base_url for the provider {format_quoted(name)}."
        )
    return VENDORS[provider.get_kind(name)]


def _get_default_url(name: str, provider: Provider, vendor: Vendor) -> str:
    if value := read_env_variable(vendor.base_url_env):
        try:
            return validate_base_url(vendor.resolve_base_url(value))
        except ValueError as error:
            raise _build_not_found_error(f"{vendor.base_url_env}: {error}") from None
    if (cloud := CLOUDS.get(vendor.name)) and (url := cloud.build_default_url(provider)):
        return url
    if vendor.base_url is None:
        raise _build_not_found_error(
            f"The provider {format_quoted(name)} has no URL. Set {vendor.base_url_env}, "
            "or the provider's base_url."
        )
    return vendor.base_url


def _is_vendor_origin(url: str, vendor: Vendor) -> bool:
    """Return whether `url` has the scheme, host and port of the vendor's base URL."""
    return vendor.base_url is not None and urlsplit(url)[:2] == urlsplit(vendor.base_url)[:2]


def _get_key_and_hint(
    name: str, provider: Provider, default_variables: tuple[str, ...], keys: Mapping[str, str]
) -> tuple[str | None, str]:
    if key := keys.get(name, "").strip():
        return key, "Check the key that is saved for it."
    variables = (provider.api_key_env,) if provider.api_key_env else default_variables
    for variable in variables:
        if key := read_env_variable(variable):
            return key, f"Check {variable}."
    if variables:
        return None, f"Set {' or '.join(variables)}."
    if provider.base_url is None:
        return None, "Set the provider's api_key_env, or remove sign_in: false."
    return None, "No key is sent to a base_url unless the provider's api_key_env names one."


def _check_key(route: Route) -> None:
    label = f"The provider {format_quoted(route.provider)}"
    try:
        route.resolve_headers()
    except UnsetVariableError as error:
        raise UnavailableError("missing_key", f"{label} cannot send its headers. {error}") from None
    # Bedrock needs its library even with a key, to decode streams.
    cloud = CLOUDS["bedrock"] if route.vendor.name == "bedrock" else route.cloud
    if cloud and (install_hint := cloud.find_missing_extra()):
        message = f"{label} needs the {cloud.label} library. {install_hint}"
        if cloud.name == "azure" and not route.settings.sign_in:
            key_name = "its api_key_env" if route.settings.base_url else route.vendor.key_envs[0]
            message = f"{label} has no key. Set {key_name}, or sign in to Entra ID. {install_hint}"
        raise UnavailableError("missing_key", message)
    if route.cloud:
        # Raises if there is no region to sign requests for.
        route.cloud.get_region(route.settings, route.url)
    if route.key is None and route.needs_key:
        reason = "has no key"
    elif route.key and not (route.key.isascii() and route.key.isprintable()):
        reason = "has a key with a line break or another invalid character"
    else:
        return
    message = f"{label} {reason}. {route.key_hint}"
    raise UnavailableError("missing_key", message)
