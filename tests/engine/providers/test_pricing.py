import genai_prices
import pytest

from engine.core.usage import Usage
from engine.providers.routing import get_model_status
from engine.providers.settings import Provider
from engine.providers.vendors import VENDORS
from tests.support.provider_server import build_completion, open_session, send_chat

PRICES = {"input": 2, "output": 10}


@pytest.mark.parametrize(
    ("prices", "usage", "cost"),
    [
        (PRICES, {}, (0.00007, "estimated")),
        ({"small": PRICES, "*": {"input": 9, "output": 9}}, {}, (0.00007, "estimated")),
        ({"*": PRICES}, {}, (0.00007, "estimated")),
        ({"large": PRICES}, {}, (None, None)),
        ({"input": 0, "output": 0}, {}, (0, "estimated")),
        (
            {**PRICES, "cached_input": 0},
            {"prompt_tokens_details": {"cached_tokens": 10}},
            (0.00005, "estimated"),
        ),
        (PRICES, {"prompt_tokens_details": {"cached_tokens": 11}}, (None, None)),
        (PRICES, {"completion_tokens": None}, (None, None)),
        (PRICES, {"prompt_tokens": 0, "completion_tokens": 0}, (None, None)),
        (PRICES, {"completion_tokens": 0}, (None, None)),
        (PRICES, {"prompt_tokens": -1}, (None, None)),
        (PRICES, {"cost": 0.5}, (0.00007, "estimated")),
        (None, {"cost": 0.5}, (0.5, "measured")),
        (None, {"cost": float("nan")}, (None, None)),
        (None, {"cost": 0.5, "is_byok": True}, (None, None)),
        (
            None,
            {"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}},
            (2.5, "measured"),
        ),
        (None, {}, (None, None)),
    ],
)
async def test_suite_prices_take_precedence_over_reported_cost(server, prices, usage, cost):
    async with server.add_reply(build_completion(usage=usage)).create_session(
        prices=prices
    ) as session:
        reply = await send_chat(session)

    assert (reply.usage.cost_usd, reply.usage.cost_source) == cost
    assert session.spent_usd == (cost[0] or 0)


async def test_a_reply_without_usage_has_no_cost(server):
    reply = await server.add_reply({**build_completion(), "usage": None}).request_reply(
        provider={"prices": PRICES}
    )

    assert reply.usage == Usage()


@pytest.mark.parametrize(
    ("ref", "listed"),
    [("openai/gpt-4o-mini", "gpt-4o-mini"), ("azure/gpt-4o", "gpt-4o-mini-2024-07-18")],
)
async def test_list_price_uses_billed_model(server, monkeypatch, ref, listed):
    vendor = VENDORS[ref.partition("/")[0]]
    monkeypatch.setenv(vendor.key_envs[0], "dummy")
    monkeypatch.setenv(vendor.base_url_env, server.url)
    body = {
        **build_completion(usage={"prompt_tokens_details": {"cached_tokens": 4}}),
        "model": listed,
    }
    server.add_reply(body)
    async with open_session() as session:
        reply = await send_chat(session, ref)

    reference_usage = genai_prices.extract_usage(
        body, provider_id=vendor.price_id, api_flavor="chat"
    )
    assert reply.usage.cost_usd == float(reference_usage.calc_price().total_price) > 0


@pytest.mark.parametrize(
    ("ref", "priced"),
    [
        ("openai/gpt-4o-mini", True),
        ("anthropic/claude-haiku-4-5", True),
        ("gemini/models/gemini-2.5-flash", True),
        ("groq/llama-3.3-70b-versatile", True),
        ("xai/grok-4", True),
        ("openrouter/anyone/anything", True),
        ("openai/no-such-model", False),
        ("ollama/deepseek-r1", False),
        ("local/gpt-4o-mini", False),
        ("nowhere/gpt-4o-mini", False),
    ],
)
def test_is_priced_needs_no_key_or_call(ref, priced):
    providers = {"local": Provider(kind="openai", base_url="http://box/v1")}

    assert get_model_status(ref, providers).is_priced is priced
