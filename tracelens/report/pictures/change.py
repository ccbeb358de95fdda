"""A comparison's waterfall, and the steps that its verdict rests on."""

from dataclasses import dataclass

import numpy as np

from tracelens.compare import Bar, Comparison
from tracelens.report.pictures.axes import Scale
from tracelens.report.pictures.timeline import Span

PADDING = 0.04


@dataclass(frozen=True)
class ChangePlot:
    """All on one axis of step time, which does not start at 0."""

    a: float
    b: float
    samples_a: list[float]
    samples_b: list[float]
    noise: Span | None
    bars: list[tuple[Bar, Span]]  # the span's text is the bar's tone


def change_plot(comparison: Comparison) -> ChangePlot:
    noise, start = comparison.noise, comparison.step_a
    margin = noise.margin or 0
    levels = [start - margin, start + margin, *(bar.end for bar in comparison.waterfall)]
    samples = [*noise.samples_a, *noise.samples_b]
    low, high = min(levels), max(levels)
    # One step that paused must not squeeze the bars to nothing.
    near = [sample for sample in samples if 2 * low - high <= sample <= 2 * high - low]
    low, high = min([low, *near]), max([high, *near])
    pad = PADDING * max(high - low, 1)
    scale = Scale(low - pad, high + pad)

    def span(first: float, last: float, text: str = "") -> Span:
        left, right = sorted(scale.place([first, last]))
        return Span(left, round(right - left, 2), text)

    def dots(values: tuple[float, ...]) -> list[float]:
        return [float(at) for at in np.unique(np.clip(scale.place(values), 0, 100).round(1))]

    return ChangePlot(
        a=scale.at(start),
        b=scale.at(comparison.step_b),
        samples_a=dots(noise.samples_a),
        samples_b=dots(noise.samples_b),
        noise=span(start - margin, start + margin) if margin else None,
        bars=[(bar, span(bar.start, bar.end, comparison.tone(bar.change))) for bar in comparison.waterfall],
    )
