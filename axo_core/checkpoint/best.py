"""Which way a metric improves, for the choice of the best checkpoint."""

# How their names end. transformers takes every metric but a loss to be better when it is greater.
_BETTER_WHEN_LOWER = (
    "perplexity",
    "divergence",
    "rewards/rejected",
    "logps/rejected",
    "rejected_geometric_mean",
    "runtime",
    "preparation_time",
)


def is_better_when_lower(metric: str | None) -> bool:
    """Whether this is one of the logged metrics whose direction transformers gets wrong."""
    return metric is not None and metric.endswith(_BETTER_WHEN_LOWER)
