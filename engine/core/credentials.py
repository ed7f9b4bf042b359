"""Credentials in a plan's settings: `${VARIABLE}` references, and detection of literal ones.

New settings with a literal one are rejected. A stored plan may have one, so output is masked.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote_plus

from engine.core.exceptions import FieldPath, InvalidValueError, Problem
from engine.core.text import format_quoted

MASK = "***"
# Shorter values, such as ports, are not masked, because that would corrupt unrelated text.
MIN_MASKED_CHARS = 6
ENV_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")

# Every header of the Portkey gateway starts with x-portkey, including those that select a model.
_SECRET_NAME = (
    r"(?i)auth(?!or(?!i[sz]))|cookie|secret|passw|credential|signature|jwt"
    r"|(?<!x-port)key(?!word)|token(?!s|i[sz])"
    r"|^(?:sig|code)$|pwd$|(?:(?<![a-z])|(?-i:(?<=[a-z])(?=[A-Z])))"
    r"(?:pwd?|pass(?:code|phrase)?|psk|bearer|hmac)(?![a-z])"
)
# In JSON, `key` and `code` are often data, so only these field names count as secret.
_SECRET_FIELD = (
    r"(?i)((api|secret|access|private|subscription).?key|passw(or)?d|pwd|passphrase|secret"
    r"|authorization|credentials?|(^|access|auth|authorization|api|bearer|refresh|hf).?token)$"
)
# These also name short options, as in `auth: none`.
_LONG_SECRET_FIELD = (
    r"(?i)(?:^|[-_])(?:auth|jwt|bearer|cookie|pass|pw|(?:app|auth|client|licen[cs]e|master).?key"
    r"|(?:ad|id|session|security|user).?token)$"
)
_MIN_SECRET_CHARS = 10
# Text allowed next to a variable in a credential: a scheme such as Bearer, or a cookie name.
_NON_SECRET_PART = rf"^\s*[A-Za-z-]+ +(?=\S)|[\w.-]+=(?=\"?\$\{{)|{ENV_VARIABLE.pattern}"
# Key formats with a known issuer prefix. These count as secret under any name.
_KNOWN_KEY = (
    r"(?<![A-Za-z0-9])(?:(?:sk|xai|glpat|pplx|nvapi|xox[abprs])-|(?:sk|rk|gsk|hf|gh[opsu]|github_pat)_"
    r"|AIza|ya29\.)(?=[\w-]{0,200}[A-Za-z0-9]{16})(?=[\w-]{0,200}[0-9A-Z])[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b|(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]+\.[\w-]+"
)
_RANDOM_VALUE = r"(?=.*\d)(?:(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9+/]{24,}={0,2}|[0-9a-f]{32,})"
_IDENTIFIER_NAME = (
    r"(?i)(id|version|model|deployment|revision|commit|sha|hash|tenant|project|organization)$"
)
_LOOKUP_KEY = r"(?i)cache|idempotency|partition"
_TOKEN_VALUE = r"(?=.{16}).*[0-9]|\S{24}"
_VARIABLE_HINT = "Write ${NAME} and set that environment variable."
_API_KEY_ENV_HINT = (
    "Put it in an environment variable, and set the provider's api_key_env to that name."
)


class UnsetVariableError(Exception):
    """A `${VARIABLE}` has no usable value."""


def read_variable(name: str) -> str:
    value = os.environ.get(name, "").strip()
    if not value:
        raise UnsetVariableError(f"The variable {name} is not set.")
    if not value.isprintable():
        raise UnsetVariableError(
            f"The variable {name} contains a line break or a control character."
        )
    return value


def resolve_variables(template: str) -> str:
    return ENV_VARIABLE.sub(lambda match: read_variable(match[1]), template)


def get_variable_values(template: str) -> dict[str, str]:
    return {name: read_variable(name) for name in ENV_VARIABLE.findall(template)}


def iter_variable_secrets(fields: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield the variable values in (name, template) `fields` that look like credentials.

    An answer may legitimately contain the other values, such as a tenant name.
    """
    for field, template in fields:
        for name, value in get_variable_values(template).items():
            if is_secret_name(field) or is_secret_name(name):
                # A variable may contain the scheme too, and a server echoes only what follows it.
                yield from (value, value.split()[-1])
            elif re.match(_TOKEN_VALUE, value):
                yield value


def validate_header_syntax(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9_.-]+", name) or not value.isprintable():
            raise InvalidValueError(
                "Each header must have a name such as X-Team, and a single-line value.",
                code="invalid_header",
            )
    return headers


def is_secret_name(name: str) -> bool:
    return bool(re.search(_SECRET_NAME, name))


def is_literal(value: str) -> bool:
    """Return whether any part of the credential `value` is a literal, not a variable."""
    return any(map(str.isalnum, re.sub(_NON_SECRET_PART, "", value)))


def is_secret_field(field: str, value: Any) -> bool:
    """Return whether a field of a JSON body or of `params` contains a literal credential."""
    if not isinstance(value, str):
        return False
    if re.match(r"[a-z][a-z0-9+]*+://", value):
        return mask_url(value) != value
    if re.search(_KNOWN_KEY, value):
        return True
    if "{{" in value or not is_literal(value):
        return False
    if re.search(_SECRET_FIELD, field):
        return True
    if len(value) < _MIN_SECRET_CHARS:
        return False
    if re.search(_LONG_SECRET_FIELD, field) or re.fullmatch(r"Bearer \S{10,}+", value):
        return True
    return is_secret_name(field) and not re.search(_LOOKUP_KEY, field) and _is_random(value)


def _is_random(value: str) -> bool:
    """Return whether `value` looks random. `ProductManualsEnglish2024Q3` is mostly words."""
    if not re.fullmatch(_RANDOM_VALUE, value):
        return False
    return sum(map(len, re.findall("(?:^|[A-Z])[a-z]{3,}", value))) < 0.6 * len(value)


def map_fields(value: Any, transform: Callable[[str, Any], Any], field: str = "") -> Any:
    """Return the JSON `value` with each scalar replaced by `transform(field, scalar)`."""
    if isinstance(value, dict):
        return {key: map_fields(item, transform, key) for key, item in value.items()}
    if isinstance(value, list):
        return [map_fields(item, transform, field) for item in value]
    return transform(field, value)


def mask_url(url: str) -> str:
    address, separator, query = url.partition("?")
    address = re.sub(r"(//(?:[^/]*:)?)([^/]*)(?=@)", _mask_password, address, count=1)
    query = re.sub(r"([^&;#=]+)=([^&;#]*)", _mask_query_value, query)
    return re.sub(_KNOWN_KEY, MASK, address + separator + query)


def _mask_password(match: re.Match[str]) -> str:
    return match[1] + MASK if is_literal(match[2]) else match[0]


def _mask_query_value(match: re.Match[str]) -> str:
    is_secret = _is_secret_parameter(unquote_plus(match[1]), unquote_plus(match[2]))
    return f"{match[1]}={MASK}" if is_secret else match[0]


def _is_secret_parameter(name: str, value: str) -> bool:
    """Return whether a query parameter or header contains a literal credential."""
    if is_secret_name(name) or re.match(r"(?i)bearer ", value):
        return is_literal(value)
    is_random = _is_random(value) and not re.search(_IDENTIFIER_NAME, name)
    return bool(is_random or re.search(_KNOWN_KEY, value))


def _mask_query_template(name: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_secret = re.search(_KNOWN_KEY, value) if "{{" in value else _is_secret_parameter(name, value)
    return MASK if is_secret else value


def _mask_field(field: str, value: Any) -> Any:
    return MASK if is_secret_field(field, value) else value


def mask_settings(settings: Any) -> Any:
    """Mask the credentials in the JSON of a target, judge, provider or assertion."""
    if not isinstance(settings, Mapping):
        return settings
    masked = dict(settings)
    if "type" in settings:
        # An assertion. Its other keys are data, and one of an unknown type may have any.
        if isinstance(judge := settings.get("judge"), Mapping) and "params" in judge:
            masked["judge"] = {**judge, **mask_settings({"params": judge["params"]})}
        return masked
    for key, value in settings.items():
        if key in ("url", "base_url") and isinstance(value, str):
            masked[key] = mask_url(value)
        elif key == "headers" and value:
            masked[key] = {n: MASK if _is_secret_parameter(n, v) else v for n, v in value.items()}
        elif key == "query" and value:
            masked[key] = map_fields(value, _mask_query_template)
        elif key in ("body", "params"):
            masked[key] = map_fields(value, _mask_field)
        elif key == "tools" and value:
            # A function definition is prompt text, but a built-in tool may contain credentials.
            masked[key] = [
                tool
                if tool.get("type", "function") == "function"
                else map_fields(tool, _mask_field)
                for tool in value
            ]
    return masked


def mask_plan(plan: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the credentials in the JSON of a plan, or of a subset of its keys."""
    masked = dict(plan)
    for key, value in plan.items():
        if key in ("target", "judge"):
            masked[key] = mask_settings(value)
        elif key == "assertions" and value:
            masked[key] = [mask_settings(assertion) for assertion in value]
        elif key == "providers" and value:
            masked[key] = {name: mask_settings(provider) for name, provider in value.items()}
    return masked


def mask_case(case: Mapping[str, Any]) -> dict[str, Any]:
    """Mask the credentials in the assertions of a case's JSON and of its turns."""
    masked = mask_plan(case)
    if turns := case.get("turns"):
        masked["turns"] = [mask_plan(turn) for turn in turns]
    return masked


def find_credentials(settings: Mapping[str, Any]) -> list[Problem]:
    """Return a problem for each value that `mask_settings` masks."""
    return list(_find_masked(settings, mask_settings(settings)))


def find_plan_credentials(plan: Mapping[str, Any]) -> list[Problem]:
    return list(_find_masked(plan, mask_plan(plan)))


def _find_masked(original: Any, masked: Any, path: FieldPath = ()) -> Iterator[Problem]:
    if original == masked:
        return
    if path and path[-1] in ("url", "base_url", "headers", "query", "body", "params", "tools"):
        has_variables = path[-1] in ("url", "headers", "query", "body")
        hint = _VARIABLE_HINT if has_variables else _API_KEY_ENV_HINT
        name = _find_masked_name(original, masked)
        subject = f"The value of {format_quoted(name)}" if name else "A credential in it"
        yield Problem(
            f"{subject} would be stored with every run. {hint}",
            path,
            code="literal_credential",
            params={"name": name},
        )
        return
    for key in original if isinstance(original, Mapping) else range(len(original)):
        yield from _find_masked(original[key], masked[key], (*path, key))


def _find_masked_name(original: Any, masked: Any) -> str | None:
    """Return the name of the field, header or query parameter with the first credential."""
    if isinstance(masked, str):
        parameter = re.search(rf"[?&;]([\w.-]+)={re.escape(MASK)}", masked)
        return parameter[1] if parameter else None
    keys = original if isinstance(original, Mapping) else range(len(original))
    key = next(key for key in keys if original[key] != masked[key])
    return _find_masked_name(original[key], masked[key]) or (key if isinstance(key, str) else None)
