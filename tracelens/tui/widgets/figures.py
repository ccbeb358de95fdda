"""Figures that several views show, in the same words."""

import re
from collections.abc import Mapping
from typing import Any

from textual.content import Content

from tracelens.advice.recommendation import Recommendation
from tracelens.model import units
from tracelens.report.glossary import DEFINITIONS
from tracelens.tui.widgets.bars import PARTITION, flow, muted, plain, stacked, wrapped
from tracelens.whatif import Prediction


def defined(*terms: str) -> dict[str, str]:
    return {term: DEFINITIONS[term] for term in terms}


def transfer_time(row: Mapping[str, Any]) -> str:
    return units.transfer(row["transfer"], row["transfer_is_bound"])


def one_unit(text: str) -> str:
    """Shortens "1 ms to 2 ms" to "1 to 2 ms"."""
    return re.sub(r" (\S+)( to [-\d.,]+ \1)\b", r"\2", text)


def replay_error(prediction: Prediction) -> str:
    return f"replay error {units.error(prediction.replay_error)}"


def signed_size(count: int) -> str:
    return f"{'+' if count >= 0 else '−'}{units.size(abs(count))}"


def partition_bar(times: Mapping[str, Any], longest: float, width: int) -> Content:
    return stacked(((ink, times[name]) for name, ink in PARTITION.items()), longest, width)


def recommendation_lines(number: int, own: Recommendation, width: int) -> list[Content]:
    """Its title, and under it the gain and the memory."""
    gain = f"occasional: {own.occurrence_text}" if own.occasional else f"gains {one_unit(own.gain_text)}"
    figures = [plain(gain, "$warning" if own.occasional else "$hidden")]
    if own.extra_memory is not None:
        memory = f"{signed_size(own.extra_memory)} memory"
        figures.append(muted(memory) if own.fits else plain(f"! {memory}, over the budget", "$warning"))
    lead = plain(f"{number} ", "$primary")
    under = flow(figures, width - len(lead), "  ")
    return [*wrapped(plain(own.title, "bold"), width, lead), *(line.pad_left(len(lead)) for line in under)]
