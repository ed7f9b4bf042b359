"""Conversion of promptfoo providers and prompts to targets and judges, without credentials."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from engine.core.credentials import ENV_VARIABLE, map_fields
from engine.core.json_values import parse_json
from engine.core.spec import Text
from engine.core.text import format_quoted, sanitize_text, to_text, truncate_text
from engine.targets.http import HttpTarget
from engine.targets.model import ModelTarget
from suites.converters.base import (
    UNCONVERTED,
    ConversionError,
    Fields,
    SourceModel,
    drop_empty,
    parse_convertible,
)
from suites.converters.promptfoo.reader import (
    STRUCTURED_SUFFIXES,
    ConfigReader,
    SourceLocation,
    is_file_reference,
    list_entries,
    read_text,
    reject_template_logic,
)
from suites.credentials import mask_target

_PROMPT_PATH = re.compile(
    r"(\w+://|exec:).*|[^\n{]*\.(txt|md|j2|jsonl?|ya?ml|csv|[cm]?[jt]s|py)(:\w+)?"
)
_PROMPT_SEPARATOR = re.compile(r"^[ \t]*---[ \t]*$", re.MULTILINE)
_NON_CHAT_MODEL = re.compile(
    r"(assistant|agents|embeddings?|image|video|realtime|live|moderation|completion|codex|chatkit"
    r"|transcription|responses|claude-agent-sdk|claude-code)[\w-]*(:|$)"
)
_PARAM_ALIASES = {"maxOutputTokens": "max_tokens", "num_predict": "max_tokens", "topP": "top_p"}
_URL_KEYS = {"apiBaseUrl", "apiHost"}
_CONNECTION_KEYS = ("apiKey", "apiKeyEnvar", *_URL_KEYS)
_TARGET_KEYS = ("tools", "stream", "output_format", "responseSchema")
_TEMPERATURE_OPT_OUTS = ("omitDefaults", "isReasoningModel")
_REJECTS_TEMPERATURE = re.compile(
    r"[:/-](o[134]\b|gpt-([5-9]|daybreak)|claude-(opus-4[-.][78]|[a-z]+-[5-9]\b))", re.IGNORECASE
)
_ENV_PLACEHOLDER = re.compile(r"\{\{ *env\.(\w+) *\}\}")
_PROMPT_PLACEHOLDER = re.compile(r"\{\{ *prompt *\}\}")
_REPLY_PATH = re.compile(r"json((?:\.\w+|\[\d+\])*)")


@dataclass(frozen=True)
class Prompt:
    text: str
    label: str | None = None
    system: str | None = None
    # The entire prompt as one string, as sent to an HTTP endpoint and returned by `echo`.
    full_text: str = ""


def read_prompts(reader: ConfigReader) -> tuple[list[Prompt], list[Fields]]:
    """Return the prompts, and a placeholder assertion for each that cannot be converted."""
    raw_prompts, prompts_location = reader.config.get("prompts"), reader.root / "prompts"
    if isinstance(raw_prompts, dict):
        raw_prompts = [{"id": path, "label": label} for path, label in raw_prompts.items()]
    prompts, unconverted = [], []
    for entry, location in list_entries(raw_prompts or "{{prompt}}", prompts_location):
        label = entry.get("label") if isinstance(entry, dict) else None
        try:
            for text in _iter_prompt_texts(reader, entry, location):
                prompts.append(_parse_prompt(text, None if label is None else to_text(label)))
        except ConversionError as reason:
            unconverted.append(reader.record_unconverted(location, "prompt", reason))
    return prompts, unconverted


def _iter_prompt_texts(reader: ConfigReader, entry: Any, location: SourceLocation) -> Iterator[str]:
    if isinstance(entry, dict):
        if entry.get("config"):
            raise ConversionError(
                "It has model settings of its own. Put them in a target's params."
            )
        entry = entry.get("raw") or entry.get("id")
    if not isinstance(entry, str) or not entry.strip():
        raise reader.build_error(
            location, "Must be a prompt's text, or file:// and its path.", "not_text"
        )
    if not is_file_reference(entry) and not _PROMPT_PATH.fullmatch(entry):
        yield entry
        return
    if entry.startswith("exec:"):
        raise ConversionError("It is code, which an import never runs.")
    for path in reader.find_files(entry, location):
        yield from _read_prompt_file(reader, path)


def _read_prompt_file(reader: ConfigReader, path: Path) -> list[str]:
    if path.suffix in (".csv", ".jsonl"):
        raise ConversionError("Prompts are read from text, Markdown, JSON and YAML files.")
    text = read_text(path)
    if path.suffix == ".txt":
        return [part.strip() for part in _PROMPT_SEPARATOR.split(text) if part.strip()]
    if path.suffix in STRUCTURED_SUFFIXES:
        reject_template_logic(text)
        return [to_text(reader.read_value(path)[0])]
    return [text]


def _parse_prompt(text: str, label: str | None) -> Prompt:
    reject_template_logic(text)
    messages = None
    with suppress(ValueError, RecursionError):
        messages = json.loads(text)
    match messages:
        case [{"role": "user", "content": str(user)}]:
            return Prompt(sanitize_text(user), label, None, text)
        case [{"role": "system", "content": str(system)}, {"role": "user", "content": str(user)}]:
            return Prompt(sanitize_text(user), label, sanitize_text(system), text)
    if isinstance(messages, list) or text.lstrip().startswith("- role:"):
        raise ConversionError("Only a system message and one user message, as JSON, are converted.")
    return Prompt(text, label, None, text)


# Maps each native provider name to the pattern of its promptfoo ID prefix.
_VENDOR_PREFIXES = {
    "openai": "openai(?::chat|:responses)?",
    "anthropic": "anthropic(?::messages)?",
    "azure": "azure(?:openai)?(?::chat)?",
    "gemini": "google",
    "ollama": "ollama(?::chat|:completion)?",
    "groq": "groq",
    "xai": "xai",
    "openrouter": "openrouter",
}
_PARAMS = (
    *("temperature", "max_tokens", "max_completion_tokens", "top_p", "top_k", "stop", "seed"),
    *("presence_penalty", "frequency_penalty", "response_format", "tool_choice", "thinking"),
    "reasoning_effort",
)


class SourceProvider(SourceModel):
    id: Text
    label: Text | None = None
    config: dict[str, Any] | None = None
    env: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        """The label, or the ID without its URL or command, which can contain a key."""
        return self.label or re.split(r"://|(?<=^exec):|(?<=^webhook):", self.id)[0]


class ProviderConverter:
    def __init__(self, reader: ConfigReader) -> None:
        self._reader = reader
        # The value of the suite's `providers` section.
        self.servers: dict[str, Fields] = {}
        # Whether a target may reply with tool calls.
        self.has_tools = False

    def parse_providers(
        self, raw_providers: Any, list_location: SourceLocation, *, is_nested: bool = False
    ) -> list[tuple[SourceProvider, SourceLocation]]:
        providers = []
        for entry, location in list_entries(raw_providers, list_location):
            if is_file_reference(entry) and entry.endswith(STRUCTURED_SUFFIXES) and not is_nested:
                with suppress(ConversionError):
                    for path in self._reader.find_files(entry, location):
                        providers += self.parse_providers(
                            *self._reader.read_value(path), is_nested=True
                        )
                    continue
            if isinstance(entry, dict) and len(entry) == 1 and "id" not in entry:
                [(name, options)] = entry.items()
                entry = (options if isinstance(options, dict) else {}) | {"id": name}
            entry = {"id": entry} if isinstance(entry, str) else entry
            providers.append((self._reader.parse_model(SourceProvider, entry, location), location))
        return providers

    def convert_target(
        self, provider: SourceProvider, prompt: Prompt, location: SourceLocation
    ) -> Fields:
        try:
            if (provider.model_extra or {}).keys() & {"transform", "prompts"}:
                raise ConversionError("It has a transform, or prompts of its own.")
            if re.fullmatch(r"https?(://.*)?", provider.id):
                return self._convert_http_target(provider, prompt, location)
            model = self._convert_model(provider, location)
            if _has_zero_default_temperature(provider):
                model["params"] = {"temperature": 0} | model.get("params", {})
        except ConversionError as reason:
            model = self.build_placeholder_target(provider, location, reason)
        return model | drop_empty(system=prompt.system, prompt=prompt.text)

    def build_placeholder_target(
        self, provider: SourceProvider, location: SourceLocation, reason: object
    ) -> Fields:
        """Build a target with a nonexistent provider, so that a run stops before any call."""
        name = format_quoted(provider.name)
        message = f"{name} is not converted, and its target will not run. {reason}"
        self._reader.add_note(location, message, "not_converted")
        return {"model": f"{UNCONVERTED}/{truncate_text(provider.name, 150)}", "prompt": "-"}

    def convert_judge(self, raw_providers: Any, location: SourceLocation) -> Any:
        """Convert a grading provider to judge settings. Raise ConversionError if unsupported."""
        if isinstance(raw_providers, dict) and raw_providers.keys() & {"text", "embedding"}:
            raw_providers = raw_providers.get("text")
        if not (providers := self.parse_providers(raw_providers, location / "provider")):
            raise ConversionError("Its provider has no text model.")
        model = self._convert_model(*providers[0])
        return drop_empty(model=model["model"], params=model.get("params"))

    def _convert_model(self, provider: SourceProvider, location: SourceLocation) -> Fields:
        config = {
            _PARAM_ALIASES.get(key, key): value for key, value in (provider.config or {}).items()
        }
        for vendor, prefix in _VENDOR_PREFIXES.items():
            id_match = re.fullmatch(f"{prefix}:(.+)", provider.id)
            if id_match and not _NON_CHAT_MODEL.match(id_match[1]):
                if "{{" in id_match[1]:
                    raise ConversionError("Its model is named by a template. Write the name out.")
                if self._has_server_variable(provider, vendor) and not config.keys() & _URL_KEYS:
                    raise ConversionError("Its env sets a server URL. Use config.apiBaseUrl.")
                server = self._register_server(vendor, config, location)
                params = {
                    key: self._reader.resolve_file(config[key], location)
                    for key in _PARAMS
                    if key in config
                }
                tools = self._reader.resolve_file(config.get("tools"), location)
                return drop_empty(
                    model=f"{server}/{id_match[1]}",
                    params=params,
                    tools=tools,
                    output_schema=self._convert_output_schema(config, location),
                    stream=config.get("stream") is True or None,
                )
        raise ConversionError("Name a model, URL or function instead: see docs/targets.md.")

    def _convert_output_schema(self, config: Fields, location: SourceLocation) -> Any:
        """Return the schema in Anthropic's `output_format` or Gemini's `responseSchema`."""
        if not (keys := [key for key in ("output_format", "responseSchema") if key in config]):
            return None
        schema = self._reader.resolve_file(config[keys[0]], location)
        if keys[0] == "output_format" and isinstance(schema, dict):
            schema = self._reader.resolve_file(schema.get("schema"), location)
        with suppress(ValueError):
            schema = parse_json(schema) if isinstance(schema, str) else schema
            if schema and "response_format" not in config:
                return ModelTarget(model="-", output_schema=schema).output_schema
        self._reader.add_note(
            location / "config" / keys[0], "Is ignored. If needed, set output_schema."
        )
        return None

    def _has_server_variable(self, provider: SourceProvider, vendor: str) -> bool:
        """Return whether the provider's `env`, or the config's for `vendor`, sets a server URL."""
        config_env = self._reader.config.get("env")
        vendor_prefixes = (
            ("GOOGLE_", "GEMINI_", "PALM_") if vendor == "gemini" else f"{vendor.upper()}_"
        )
        names = map(str, config_env if isinstance(config_env, dict) else ())
        variable_names = [
            *(provider.env or ()),
            *(name for name in names if name.startswith(vendor_prefixes)),
        ]
        return bool(re.search("URL|HOST|ENDPOINT", " ".join(variable_names)))

    def _register_server(self, vendor: str, config: Fields, location: SourceLocation) -> str:
        for key in sorted(
            config.keys() - {*_PARAMS, *_CONNECTION_KEYS, *_TARGET_KEYS, *_TEMPERATURE_OPT_OUTS}
        ):
            self._reader.add_note(
                location / "config" / key, "Is ignored. If needed, add it to params."
            )
        variable = config.get("apiKeyEnvar")
        if variable_match := ENV_VARIABLE.fullmatch(
            _convert_env_placeholders(config.get("apiKey"))
        ):
            variable = variable_match[1]
        elif "apiKey" in config:
            self._reader.add_note(
                location / "config" / "apiKey",
                "Is not copied. Set it in an environment variable.",
                "credential_omitted",
            )
        if variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", str(variable)):
            raise ConversionError("Its apiKeyEnvar is not the name of a variable.")
        base_url = config.get("apiBaseUrl")
        if host := config.get("apiHost"):
            base_url = f"https://{host}" + ("/v1" if vendor == "openai" else "")
        if base_url and re.search(r"[@?{]", str(base_url)):
            raise ConversionError("Its URL has a variable, a password or a query.")
        if not (settings := drop_empty(base_url=base_url, api_key_env=variable)):
            return vendor
        settings = {"kind": vendor, **settings}
        matching_names = (name for name, server in self.servers.items() if server == settings)
        name = next(matching_names, f"{vendor}-{len(self.servers) + 1}")
        self.servers[name] = settings
        return name

    def _convert_http_target(
        self, provider: SourceProvider, prompt: Prompt, location: SourceLocation
    ) -> Fields:
        config = provider.config or {}
        parser = config.get("transformResponse") or config.get("responseParser") or "json"
        supported_keys = {"url", "method", "headers", "body", "transformResponse", "responseParser"}
        if unsupported_keys := sorted(
            config.keys() - supported_keys - {"maxRetries", "queryParams"}
        ):
            raise ConversionError(f"Its {format_quoted(unsupported_keys[0])} has no equivalent.")
        if not (path := _REPLY_PATH.fullmatch(str(parser).strip())):
            raise ConversionError(
                "Its reply is read by code. Only a path such as json.a.b converts."
            )
        if not isinstance(headers := config.get("headers") or {}, dict):
            raise ConversionError("Its headers are not a mapping.")
        if not isinstance(query := config.get("queryParams") or {}, dict):
            raise ConversionError("Its queryParams are not a mapping.")
        target = drop_empty(
            url=_convert_env_placeholders(config.get("url") or provider.id),
            method=str(config.get("method", "GET")).upper(),
            headers={name: _convert_env_placeholders(value) for name, value in headers.items()},
            query=map_fields(query, lambda _, value: _insert_prompt(str(value), prompt.full_text)),
            body=map_fields(
                _parse_body(config.get("body")),
                lambda _, value: _insert_prompt(value, prompt.full_text),
            ),
            response={"answer": f"${path[1]}"},
        )
        if target["method"] == "GET" and not query:
            raise ConversionError("It is a GET request with no queryParams.")
        masked_target = mask_target(target)
        parse_convertible(HttpTarget, masked_target)
        if urlsplit(masked_target["url"]).username:
            raise ConversionError("Its URL has a user name. Send credentials in a header.")
        if masked_target != target:
            self._reader.add_note(
                location,
                "Values that could be credentials are not copied. Set their variables.",
                "credential_omitted",
            )
        return masked_target


def _has_zero_default_temperature(provider: SourceProvider) -> bool:
    """Return whether promptfoo sends `temperature: 0` when the config has no temperature."""
    config = provider.config or {}
    if any(map(config.get, _TEMPERATURE_OPT_OUTS)) or _REJECTS_TEMPERATURE.search(provider.id):
        return False
    if provider.id.startswith("anthropic:"):
        return not config.keys() & {"top_p", "thinking"}
    return not provider.id.startswith(("google:", "ollama:"))


def _convert_env_placeholders(value: Any) -> str:
    return _ENV_PLACEHOLDER.sub(r"${\1}", to_text(value))


def _parse_body(body: Any) -> Any:
    with suppress(ValueError, RecursionError):
        body = json.loads(body) if isinstance(body, str) else body
    if not isinstance(body, dict | list):
        raise ConversionError("It has no JSON body.")
    return body


def _insert_prompt(value: Any, prompt: str) -> Any:
    if not isinstance(value, str):
        return value
    reject_template_logic(value)
    return _PROMPT_PLACEHOLDER.sub(lambda _: prompt, value)
