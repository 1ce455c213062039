"""Estimates the cost of tokens at list prices, from the offline table of `genai-prices`."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from teamlog.domain.events.usage import UsageRecorded

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice


@cache
def _find_model_price(model: str) -> ModelPrice | None:
    import genai_prices  # it takes longer to import than a command takes to run

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model_ref=model).model_price
    except LookupError:
        return None


def estimate_cost_usd(usage: UsageRecorded) -> float | None:
    """Return the cost of `usage` in US dollars, or None if its model has no known price.

    A model's price can depend on the size of the request, so the mean response is priced.
    """
    model_price = _find_model_price(usage.model) if usage.model else None
    if not model_price:
        return None
    import genai_prices

    response_count = max(1, usage.response_count)
    mean_usage = genai_prices.Usage(
        input_tokens=(usage.input + usage.cached) // response_count,
        cache_read_tokens=usage.cached // response_count,
        cache_write_tokens=min(usage.cache_written, usage.input) // response_count,
        output_tokens=usage.output // response_count,
    )
    return float(model_price.calc_price(mean_usage)["total_price"]) * response_count
