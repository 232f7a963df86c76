"""Altair charts of the measurements in figures/data. `figures.style.use()` sets their theme."""

from figures.charts.against_length import (
    error_by_length,
    first_order_benchmark,
    headline,
    memory_by_length,
    paper_benchmark,
    speed_by_length,
)
from figures.charts.by_shape import other_shapes, six_shapes
from figures.charts.model import induction_heads, learned_delta, model_benchmark, selective_copying
from figures.charts.tuning import loop_or_tree

__all__ = [
    "error_by_length",
    "first_order_benchmark",
    "headline",
    "induction_heads",
    "learned_delta",
    "loop_or_tree",
    "memory_by_length",
    "model_benchmark",
    "other_shapes",
    "paper_benchmark",
    "selective_copying",
    "six_shapes",
    "speed_by_length",
]
