"""The schema of a suite's `providers` and `judge` sections."""

import math
import re
from operator import not_
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_validator,
    model_validator,
)

from engine.core.credentials import validate_header_syntax
from engine.core.exceptions import InvalidValueError, Problem
from engine.core.spec import Amount, JsonObject, Name, Spec, Text
from engine.core.text import find_closest, parse_http_url, suggest_closest
from engine.providers.vendors import VENDORS
from engine.providers.vendors.openai import OpenAI

Count = Annotated[int, Field(ge=1, le=10**12)]
# Both become part of a URL that receives credentials. The region "s3" would name a bucket's host.
REGION_PATTERN = r"(?:global|us|eu|[a-z]{2,20}(?:-[a-z]{1,20}){1,3}-?[0-9]{1,2})"
PROJECT_PATTERN = r"[a-z0-9][a-z0-9.:-]{0,99}"
_OPENAI_KINDS = tuple(name for name, vendor in VENDORS.items() if isinstance(vendor, OpenAI))
# The settings that only some kinds accept.
KINDS_BY_SETTING = {
    "api": _OPENAI_KINDS,
    "sign_in": ("azure", "bedrock", "vertex"),
    "region": ("bedrock", "vertex"),
    "profile": ("bedrock",),
    "project": ("vertex",),
}


def validate_base_url(url: str) -> str:
    """Return `url` stripped, or raise ValueError. Messages omit the URL, which may be secret."""
    url = url.strip()
    if "${" in url:
        raise InvalidValueError(
            "Cannot contain a ${VARIABLE}. Write the full URL.", code="variable_not_allowed"
        )
    if " " in url or (parts := parse_http_url(url)) is None:
        raise InvalidValueError(
            "Must be an http or https URL, such as http://127.0.0.1:8000/v1.", code="invalid_url"
        )
    query = {name for name, _ in parse_qsl(parts.query, keep_blank_values=True)}
    if "@" in parts.netloc or parts.fragment or query - {"api-version"}:
        raise InvalidValueError(
            "Cannot contain credentials, or a query parameter other than api-version. "
            "Put the key in an environment variable and set api_key_env to its name.",
            code="url_credentials",
        )
    return url


def _validate_kind(kind: str) -> str:
    if kind not in VENDORS:
        raise InvalidValueError(
            f"Must be one of {', '.join(VENDORS)}.{suggest_closest(kind, VENDORS)}",
            code="invalid_choice",
            suggestion=find_closest(kind, VENDORS),
            choices=[*VENDORS],
        )
    return kind


def _validate_variable_name(name: str) -> str:
    is_key_like = len(name) > 30 and not name.isupper() and re.search(r"\d", name)
    if is_key_like or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise InvalidValueError(
            "Must be the name of a variable, such as MY_API_KEY, and not the key.",
            code="invalid_variable_name",
        )
    return name


def _validate_headers(headers: dict[str, str]) -> dict[str, str]:
    if any("{{" in value for value in headers.values()):
        raise InvalidValueError(
            "Cannot contain {{name}}, because every case sends the same headers.",
            code="placeholder_not_allowed",
        )
    return validate_header_syntax(headers)


def _validate_region(region: str) -> str:
    if not re.fullmatch(REGION_PATTERN, region):
        message = "Must be a region, such as us-east-1 or europe-west4."
        raise InvalidValueError(message, code="invalid_region")
    return region


def _validate_project(project: str) -> str:
    if not re.fullmatch(PROJECT_PATTERN, project):
        message = "Must be a Google Cloud project ID, such as my-project."
        raise InvalidValueError(message, code="invalid_project")
    return project


class Prices(Spec):
    """Token prices, in US dollars per million tokens."""

    input: Amount = Field(description="US dollars per million input tokens.")
    output: Amount = Field(description="US dollars per million output or reasoning tokens.")
    cached_input: Amount | None = Field(
        None, description="US dollars per million cache read tokens. Default: the input price."
    )
    cache_write: Amount | None = Field(
        None, description="US dollars per million cache write tokens. Default: the input price."
    )


def _get_price_list_tag(prices: Any) -> str:
    values = prices.values() if isinstance(prices, dict) else ()
    return "<by model>" if any(isinstance(value, dict | Prices) for value in values) else "<all>"


PriceList = Annotated[
    Annotated[Prices, Tag("<all>")] | Annotated[dict[Name, Prices], Tag("<by model>")],
    Discriminator(_get_price_list_tag),
]
Kind = Annotated[
    Text, AfterValidator(_validate_kind), Field(json_schema_extra={"enum": [*VENDORS]})
]


# Slightly over a minute, so that no one-minute window at the provider exceeds its limit.
_RATE_WINDOW_SECONDS = 61


class Limits(Spec):
    """Limits shared by all of a provider's models, across all runs and workers."""

    concurrency: Count | None = Field(
        None, description="The maximum number of concurrent requests."
    )
    requests_per_minute: Count | None = Field(
        None, description="The maximum number of requests per minute."
    )
    tokens_per_minute: Count | None = Field(
        None, description="The maximum number of estimated tokens per minute."
    )

    def compute_interval_seconds(self, tokens: int) -> float:
        """Return the seconds that a call of `tokens` uses, with whole calls per minute."""
        demands = ((1, self.requests_per_minute), (tokens, self.tokens_per_minute))
        calls_per_minute = (
            max(1, limit // amount) for amount, limit in demands if limit and amount
        )
        return _RATE_WINDOW_SECONDS / min(calls_per_minute, default=math.inf)


class Provider(Spec):
    kind: Kind | None = Field(
        None,
        description="The API format. Default: the built-in provider of the same name, or openai.",
    )
    base_url: Annotated[Text, AfterValidator(validate_base_url)] | None = Field(
        None, description="The base URL of the API. No key is sent to it unless api_key_env is set."
    )
    api_key_env: Annotated[Name, AfterValidator(_validate_variable_name)] | None = Field(
        None, description="The name of the environment variable that contains the API key."
    )
    api: Literal["chat", "responses"] | None = Field(
        None,
        exclude_if=not_,
        description="The OpenAI API. Default: responses on OpenAI's own host, and chat elsewhere.",
    )
    headers: Annotated[dict[Name, Text], AfterValidator(_validate_headers)] = Field(
        {}, exclude_if=not_, description="Request headers. Values may contain ${VARIABLE}."
    )
    sign_in: bool | None = Field(
        None,
        exclude_if=lambda value: value is None,
        description="Use this machine's AWS, Google Cloud or Entra ID credentials. "
        "Default: if there is no key, and base_url is unset or in the cloud's own domain.",
    )
    region: Annotated[Name, AfterValidator(_validate_region)] | None = Field(
        None,
        exclude_if=not_,
        description="The Bedrock region or Vertex location. "
        "Default: AWS_REGION or GOOGLE_CLOUD_LOCATION.",
    )
    project: Annotated[Name, AfterValidator(_validate_project)] | None = Field(
        None, exclude_if=not_, description="The Vertex project. Default: GOOGLE_CLOUD_PROJECT."
    )
    profile: Name | None = Field(
        None, exclude_if=not_, description="The AWS profile for Bedrock. Default: AWS_PROFILE."
    )
    prices: PriceList | None = Field(
        None, description='Token prices: one set for all models, or a set per model name or "*".'
    )
    limits: Limits | None = Field(None, description="Rate limits, shared by all runs and workers.")

    def get_kind(self, name: str) -> str:
        """Return the kind of this provider, given its `name`."""
        has_cloud_settings = self.sign_in is not None or self.region or self.project or self.profile
        if name in ("bedrock", "vertex") and self.base_url and not has_cloud_settings:
            # Before they were built in, suites used these names for OpenAI-compatible endpoints.
            return self.kind or "openai"
        return self.kind or (name if name in VENDORS else "openai")

    def find_problems(self, name: str) -> list[Problem]:
        """Return a problem for each setting that this provider's kind would ignore."""
        kind = self.get_kind(name)
        problems = [
            Problem(
                f"Does not apply to the kind {kind}, only to {', '.join(kinds)}.",
                (setting,),
                code="not_applicable",
                params={"kind": kind},
            )
            for setting, kinds in KINDS_BY_SETTING.items()
            if getattr(self, setting) is not None and kind not in kinds
        ]
        if self.sign_in and (self.api_key_env or "authorization" in map(str.lower, self.headers)):
            message = "Cannot be combined with api_key_env or an Authorization header."
            problems.append(Problem(message, ("sign_in",), code="conflicting_fields"))
        return problems

    def get_prices(self, model: str) -> Prices | None:
        if isinstance(self.prices, dict):
            return self.prices.get(model) or self.prices.get("*")
        return self.prices


def _validate_providers(providers: dict[str, Provider]) -> dict[str, Provider]:
    for name, provider in providers.items():
        for problem in provider.find_problems(name):
            error = InvalidValueError(problem.message, code=problem.code, **problem.params)
            # Unlike a ValueError, this locates the error at the setting.
            location = (name, *problem.path)
            raise ValidationError.from_exception_data(
                "Provider",
                [{"type": "value_error", "loc": location, "input": None, "ctx": {"error": error}}],
            )
    return providers


Providers = Annotated[dict[Name, Provider], AfterValidator(_validate_providers)]


class JudgeSettings(Spec):
    """The judge model. The text "provider/model" is short for `{model: "provider/model"}`."""

    model: Name = Field(description="The model as provider/model, such as openai/gpt-6-luna.")
    params: JsonObject = Field(
        {}, description="Request parameters for the provider, such as max_tokens."
    )
    retries: int | None = Field(
        None, ge=0, le=20, description="Retries after a failed call. Default: 2."
    )
    timeout_seconds: float | None = Field(
        None, gt=0, le=86_400, description="The timeout of each attempt, in seconds. Default: 120."
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_model_shorthand(cls, value: Any) -> Any:
        return {"model": value} if isinstance(value, str) else value

    @field_validator("model")
    @classmethod
    def _validate_model_name(cls, value: str) -> str:
        provider, _, model = (part.strip() for part in value.partition("/"))
        if not provider or not model:
            message = "Must be provider/model, such as openai/gpt-6-luna."
            raise InvalidValueError(message, code="invalid_model_name")
        return f"{provider}/{model}"
