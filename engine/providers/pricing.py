"""Call pricing. Precedence: the suite's prices, the reported cost, then list prices."""

from functools import lru_cache

lazy import genai_prices

from engine.core.usage import FIXED_POINT_SCALE, Usage, to_fixed_point
from engine.providers.base import Billing, JsonDict, Vendor
from engine.providers.settings import Prices


class Pricing:
    """Prices one model's calls. `use_list_prices` is False for a custom base URL."""

    def __init__(
        self, vendor: Vendor, model: str, suite_prices: Prices | None, *, use_list_prices: bool
    ) -> None:
        self._vendor, self._model, self._suite_prices = vendor, model, suite_prices
        self._price_id = vendor.price_id if use_list_prices else None

    @property
    def is_priced(self) -> bool:
        """Whether calls can be priced, as far as is known before the first call."""
        if self._suite_prices or self._vendor.reports_cost:
            return True
        return self.apply_cost(Usage(1, 1)).cost_usd is not None

    def apply_cost(self, usage: Usage, reply: JsonDict | None = None) -> Usage:
        """Set the cost on `usage` if it can be computed, and return `usage`."""
        if not (self._suite_prices or self._price_id):
            return usage
        input_tokens, output_tokens = usage.input_tokens, usage.output_tokens
        cached_tokens, cache_write_tokens = (
            usage.cached_tokens or 0,
            self._vendor.count_cache_write_tokens(reply or {}),
        )
        # Every call has input tokens, so zero is the placeholder of a gateway that does not count.
        if (
            not input_tokens
            or output_tokens is None
            or cached_tokens + cache_write_tokens > input_tokens
        ):
            return usage
        cost, billing = None, self._vendor.get_billing(reply or {})
        model = self._vendor.get_billed_model(self._model, reply or {})
        if self._suite_prices:
            cost = _compute_suite_cost(
                self._suite_prices,
                input_tokens,
                output_tokens,
                cached_tokens,
                cache_write_tokens,
                billing,
            )
            if billing.web_searches and (price_id := self._vendor.price_id):
                # The suite's prices cover tokens only, so web searches use list prices.
                search_billing = Billing(web_searches=billing.web_searches)
                search_cost = _compute_list_cost(price_id, model, 0, 0, 0, 0, 0, search_billing)
                cost = (
                    None
                    if search_cost is None
                    else to_fixed_point(cost + search_cost) / FIXED_POINT_SCALE
                )
        elif self._price_id and usage.cost_usd is None:
            reasoning_tokens = min(usage.reasoning_tokens or 0, output_tokens)
            tokens = (
                input_tokens,
                output_tokens,
                cached_tokens,
                cache_write_tokens,
                reasoning_tokens,
            )
            cost = _compute_list_cost(self._price_id, model, *tokens, billing)
        if cost is not None:
            usage.cost_usd, usage.cost_source = cost, "estimated"
        return usage


def _compute_suite_cost(
    prices: Prices,
    input_tokens: int,
    output_tokens: int,
    cached_tokens: int,
    cache_write_tokens: int,
    billing: Billing,
) -> float:
    cost_microusd = (
        input_tokens - cached_tokens - cache_write_tokens
    ) * prices.input + output_tokens * prices.output
    cost_microusd += cached_tokens * (
        prices.input if prices.cached_input is None else prices.cached_input
    )
    write_price = prices.input if prices.cache_write is None else prices.cache_write
    cache_write_1h_tokens = min(billing.cache_write_1h_tokens, cache_write_tokens)
    cost_microusd += (
        cache_write_tokens - cache_write_1h_tokens
    ) * write_price + cache_write_1h_tokens * max(write_price, 2 * prices.input)
    return to_fixed_point(cost_microusd / 1e6) / FIXED_POINT_SCALE


@lru_cache(maxsize=16_384)
def _compute_list_cost(
    price_id: str,
    model: str,
    input_tokens: int,
    output_tokens: int,
    cached_tokens: int,
    cache_write_tokens: int,
    reasoning_tokens: int,
    billing: Billing,
) -> float | None:
    usage = genai_prices.Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cached_tokens,
        cache_write_tokens=cache_write_tokens,
        cache_write_1h_tokens=min(billing.cache_write_1h_tokens, cache_write_tokens),
        output_reasoning_tokens=reasoning_tokens,
        web_searches=billing.web_searches,
    )
    try:
        price = genai_prices.calc_price(
            usage, model, provider_id=price_id, price_context=dict(billing.context)
        )
    except LookupError, ValueError:
        return None
    # A model listed without a token price is unpriced, not free.
    return None if price.model_price.input_mtok is None else float(price.total_price)
