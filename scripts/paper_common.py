"""What the paper's experiments share."""

from collections.abc import Sequence

ATTENTIONS = ("dual_triangle", "bidirectional", "causal")


def spread(values: Sequence[float], digits: int) -> str:
    """The mean, and the range over seeds."""
    return f"{sum(values) / len(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def shape_for(attention: str, layers: int, hidden_size: int, heads: int) -> dict[str, str | int]:
    """Networks with equally many weights: under dual-triangle attention each head is cut in two."""
    heads *= 2 if attention == "dual_triangle" else 1
    sizes = {"layers": layers, "hidden_size": hidden_size, "ffn_size": 4 * hidden_size}
    return {"attention": attention, **sizes, "heads": heads, "head_width": hidden_size // heads}
