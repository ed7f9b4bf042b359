"""The forms for a provider, for an HTTP target, and for testing either."""

from dataclasses import replace
from typing import Any

from django import forms

from dashboard import fields
from dashboard.fields import ABSENT
from dashboard.forms import SpecForm
from engine.core.exceptions import Problem
from engine.core.limits import MAX_NAME_CHARS
from engine.providers.settings import Limits, Prices, Provider
from engine.providers.vendors import VENDORS
from engine.targets.http import HttpTarget
from runs.preflight.probes import DEFAULT_TEST_INPUT
from suites.models import RegisteredProvider, RegisteredTarget

_ALL_MODELS = "*"
_CONNECTION_FIELDS = ("base_url", "api_key_env", "headers")
_CLOUD_FIELDS = ("region", "project", "profile")


class _EntryForm(SpecForm):
    def add_name_field(self, entry: RegisteredProvider | RegisteredTarget, help_text: str) -> None:
        if entry.pk is None:
            self.add_field(("name",), forms.CharField(label="Name", help_text=help_text))


class ProviderForm(_EntryForm):
    def __init__(
        self, provider: RegisteredProvider, config: dict[str, Any], data: Any, **kwargs: Any
    ) -> None:
        super().__init__(data, **kwargs)
        self.add_name_field(
            provider, "Suites use it as name/model. A built-in name overrides that provider."
        )
        self._add_choice_field("kind", config, "Kind", {name: name for name in VENDORS})
        self.add_model_fields(Provider, config, only=_CONNECTION_FIELDS + _CLOUD_FIELDS)
        self._add_choice_field(
            "api", config, "OpenAI API", {"chat": "Chat Completions", "responses": "Responses"}
        )
        self._add_choice_field("sign_in", config, "Cloud sign-in", {True: "Yes", False: "No"})
        self.fields["api"].help_text = "Automatic uses Responses only on OpenAI's own host."
        self.fields[
            "sign_in"
        ].help_text = "Automatic signs in if there is no key, and the URL is the cloud's own."
        self.fields["headers"].widget.attrs["placeholder"] = "X-Gateway-Token: ${GATEWAY_TOKEN}"
        self.fields["profile"].label = "AWS profile"
        self.fields["base_url"].help_text = "Leave empty for the default URL of this kind."
        self.fields["api_key_env"].label = "Or an environment variable"
        self.fields["api_key_env"].help_text = "Set it for every server and worker."
        self._add_key_fields(has_stored_key=bool(provider.encrypted_key))
        self._add_price_fields(config.get("prices") or {})
        self.add_model_fields(Limits, config.get("limits"), parent_path=("limits",))

    def _add_choice_field(
        self, name: str, config: dict[str, Any], label: str, options: dict[Any, str]
    ) -> None:
        field = fields.StoredChoiceField(
            config.get(name, ABSENT),
            options,
            blank="Automatic",
            label=label,
            help_text=Provider.model_fields[name].description,
            required=False,
        )
        self.add_field((name,), field)

    def _add_key_fields(self, *, has_stored_key: bool) -> None:
        help_text = "Stored encrypted, and never shown again."
        if has_stored_key:
            help_text = "One is stored. Leave empty to keep it, unless the kind or the URL changes."
            self.fields["forget"] = forms.BooleanField(
                label="Remove the stored key", required=False
            )
        widget = forms.PasswordInput({"autocomplete": "new-password"})
        key_field = forms.CharField(
            label="API key", help_text=help_text, required=False, widget=widget
        )
        self.add_field(("key",), key_field)

    def _add_price_fields(self, prices: dict[str, Any]) -> None:
        is_per_model = any(isinstance(price, dict) for price in prices.values())
        model_prices = {
            name: price for name, price in prices.items() if is_per_model and name != _ALL_MODELS
        }
        self.add_model_fields(
            Prices, prices.get(_ALL_MODELS) if is_per_model else prices, parent_path=("prices",)
        )
        for field in self.select_fields("prices"):
            field.field.required = False
        prices_field = fields.JsonValueField(
            model_prices or ABSENT,
            label="Per-model prices",
            help_text="These override the prices above.",
            placeholder='{"large": {"input": 3, "output": 15}}',
        )
        self.add_field(("by_model",), prices_field)

    def get_price_fields(self) -> list[forms.BoundField]:
        return self.select_fields("prices")

    def get_limit_fields(self) -> list[forms.BoundField]:
        return self.select_fields("limits")

    def clean_by_model(self) -> Any:
        model_prices = self.cleaned_data["by_model"]
        entries = model_prices.values() if isinstance(model_prices, dict) else [None]
        if model_prices is not ABSENT and not all(isinstance(entry, dict) for entry in entries):
            raise forms.ValidationError(
                'Write {"MODEL": {"input": 3, "output": 15}}.', code="invalid_format"
            )
        return model_prices

    def get_settings(self) -> dict[str, Any]:
        config = self.get_raw_config(exclude=("name", "key"))
        if model_prices := config.pop("by_model", None):
            config["prices"] = model_prices | (
                {_ALL_MODELS: config["prices"]} if "prices" in config else {}
            )
        return config

    def get_key_update(self) -> str | None:
        """Return the new API key, "" to remove the stored key, or None to keep it."""
        return self.cleaned_data["key"] or ("" if self.cleaned_data.get("forget") else None)

    def locate_problem(self, problem: Problem) -> tuple[str | None, str]:
        path = problem.path
        if path[:1] == ("prices",) and self.cleaned_data.get("by_model", ABSENT) is not ABSENT:
            path = ("prices", *path[2:]) if _ALL_MODELS in path else ("by_model", *path[1:])
        return super().locate_problem(replace(problem, path=path))


class TargetForm(_EntryForm):
    def __init__(self, target: RegisteredTarget, config: dict[str, Any], data: Any) -> None:
        super().__init__(data)
        self.add_name_field(target, "What editors see when they choose a suite's target.")
        self.add_model_fields(HttpTarget, config)
        self.fields["body"].widget.attrs["placeholder"] = '{"message": "{{input}}"}'

    def get_request_fields(self) -> list[forms.BoundField]:
        return self.select_fields("name", "url", "method", "headers", "query", "body")

    def get_response_fields(self) -> list[forms.BoundField]:
        return self.select_fields("response")

    def get_other_fields(self) -> list[forms.BoundField]:
        grouped_names = {
            field.name for field in (*self.get_request_fields(), *self.get_response_fields())
        }
        return [field for field in self if field.name not in grouped_names]

    def get_settings(self) -> dict[str, Any]:
        return self.get_raw_config(exclude=("name",))


class ModelTestForm(forms.Form):
    model = forms.CharField(
        max_length=MAX_NAME_CHARS, help_text="As the provider names it, such as gpt-6-luna."
    )


class TargetTestForm(forms.Form):
    question = forms.CharField(
        max_length=2000,
        initial=DEFAULT_TEST_INPUT,
        help_text="Also used for any {{name}} in the request.",
    )
