"""The registry of vendors."""

from engine.providers.base import Vendor
from engine.providers.vendors.anthropic import Anthropic
from engine.providers.vendors.bedrock import Bedrock
from engine.providers.vendors.gemini import Gemini
from engine.providers.vendors.ollama import Ollama
from engine.providers.vendors.openai import XAI, Azure, Groq, OpenAI, OpenRouter
from engine.providers.vendors.vertex import VertexGemini

VENDORS: dict[str, Vendor] = {
    vendor.name: vendor
    for vendor in (
        Anthropic(),
        Gemini(),
        Ollama(),
        OpenAI(),
        Azure(),
        Groq(),
        XAI(),
        OpenRouter(),
        Bedrock(),
        VertexGemini(),
    )
}
