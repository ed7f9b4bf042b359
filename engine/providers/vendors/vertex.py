"""Gemini and Claude on Vertex AI. Base URL paths end in /projects/PROJECT/locations/LOCATION."""

from typing import ClassVar
from urllib.parse import quote

from engine.providers.base import Billing, ChatRequest, JsonDict, Vendor, build_price_context
from engine.providers.vendors.anthropic import Anthropic
from engine.providers.vendors.gemini import Gemini

# The version that Anthropic's Vertex client sends. `anthropic_version` in params overrides it.
CLAUDE_API_VERSION = "2026-10-21"
_SERVICE_TIERS = {"ON_DEMAND_PRIORITY": "priority", "ON_DEMAND_FLEX": "flex"}


def _get_model_id(model: str) -> str:
    """Return the ID in `model`, which may have a prefix such as publishers/google/models/."""
    return model.rpartition("/")[2]


class _Vertex(Vendor):
    name = "vertex"
    base_url: ClassVar[str | None] = None
    base_url_env = "GOOGLE_VERTEX_BASE_URL"
    key_envs: ClassVar[tuple[str, ...]] = ()
    price_id = "google"
    publisher: str
    method: str

    def build_headers(self, key: str | None) -> dict[str, str]:
        return Vendor.build_headers(self, key)

    def build_path(self, base: str, model: str) -> str:
        # A tuned model is deployed to an endpoint.
        is_endpoint = model.startswith("endpoints/")
        collection = "endpoints" if is_endpoint else f"publishers/{self.publisher}/models"
        return f"{base}/{collection}/{quote(_get_model_id(model), safe='@')}:{self.method}"

    def get_billed_model(self, model: str, reply: JsonDict) -> str:
        return _get_model_id(model)


class VertexGemini(_Vertex, Gemini):
    publisher, method = "google", "generateContent"

    def get_billing(self, reply: JsonDict) -> Billing:
        tier = _SERVICE_TIERS.get((reply.get("usageMetadata") or {}).get("trafficType", ""))
        billing = super().get_billing(reply)
        return billing._replace(context=build_price_context(service_tier=tier)) if tier else billing


class VertexClaude(_Vertex, Anthropic):
    publisher, method = "anthropic", "rawPredict"

    def build_stream_url(self, url: str) -> str:
        return url.replace(":rawPredict", ":streamRawPredict")

    def build_request_body(self, model: str, request: ChatRequest) -> JsonDict:
        body = super().build_request_body(model, request)
        del body["model"]
        return {"anthropic_version": CLAUDE_API_VERSION, **body}


def get_vertex_vendor(model: str) -> Vendor:
    return VertexClaude() if _get_model_id(model).startswith("claude") else VertexGemini()
