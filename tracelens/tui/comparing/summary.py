"""A comparison's verdict, waterfall and table, as lines of a given width."""

from collections.abc import Sequence
from itertools import groupby

from textual.content import Content

from tracelens.compare import Comparison, Row
from tracelens.model.units import duration
from tracelens.tui.widgets.bars import MUTED, muted, plain, wrapped

_TONES = {"better": "$success", "worse": "$error", "faster": "$success", "slower": "$error"}
_VALUE, _CHANGE = 10, 19  # columns


def verdict_lines(comparison: Comparison, width: int, with_reasons: bool) -> list[Content]:
    headline = plain(comparison.headline, f"bold {_TONES.get(comparison.verdict, '$warning')}")
    if not with_reasons:
        return wrapped(headline, width)
    return [*wrapped(headline, width), *wrapped(plain(" ".join(comparison.details)), width)]


def waterfall_lines(comparison: Comparison, width: int, glyphs_only: bool) -> list[Content]:
    bars, a, b = comparison.waterfall, comparison.step_a, comparison.step_b
    levels = [a, *(bar.end for bar in bars)]
    # Small changes would not show from 0, so then the axis starts a little below the lowest level.
    high = max(levels)
    low = min(levels) - (high - min(levels)) / 4 if 0.7 * high < min(levels) < high else 0
    names = max(len(bar.label) for bar in bars) + 1
    room = max(width - names - _VALUE - 2, 4)

    def column(time: float) -> int:
        return round(max(time - low, 0) / (high - low) * room)

    def total(name: str, time: float) -> Content:
        drawn = ("┅" if low else "▆") + "▆" * (column(time) - 1)
        return Content.assemble((f"{name:<{names}}{duration(time):>{_VALUE}}  ", "bold"), (drawn, MUTED))

    lines = [total("A step", a)]
    for bar in bars:
        first, stop = sorted((column(bar.start), column(bar.end)))
        tone, arrow = ("$error", "▶") if bar.change > 0 else ("$success", "◀")
        body = ("▓" if glyphs_only else "▆") * (stop - first - 1)
        drawn = (body + arrow if bar.change > 0 else arrow + body) if stop > first else "╎"
        value = f"{bar.change_text:>{_VALUE}}{'*' if bar.basis == 'inferred' else ' '}"
        indent = " " * min(first, room - 1)
        text = (f"{value} {indent}{drawn}", tone if stop > first else MUTED)
        lines.append(Content.assemble(bar.label.ljust(names), text))
    lines += [total("B step", b), Content("")]
    for bar in sorted(bars, key=lambda bar: -abs(bar.change)):
        lines += wrapped(plain(f"{bar.label}: ") + muted(bar.note), width, muted("· "))
    lines += [Content("")] * bool(comparison.warnings)
    for warning in comparison.warnings:
        lines += wrapped(muted(warning), width, Content.styled("! ", "$warning"))
    return lines


def table_lines(rows: Sequence[Row], width: int) -> list[Content]:
    longest = max((len(text) for row in rows for text in (row.label, row.group)), default=0)
    names = min(max(width - 2 * (_VALUE + 1) - _CHANGE - 1, 8), longest)

    def line(row: Row) -> Content:
        label = plain(row.label).truncate(names, ellipsis=True, pad=True)
        change = (f" {row.change_text:>{_CHANGE}}", _TONES.get(row.tone, MUTED))
        text = Content.assemble(label, f" {row.a_text:>{_VALUE}} {row.b_text:>{_VALUE}}", change)
        return text + muted(f"  {row.note}") if text.cell_length + len(row.note) + 2 <= width else text

    lines = []
    for group, members in groupby(rows, lambda row: row.group):
        columns = f" {'A':>{_VALUE}} {'B':>{_VALUE}} {'change':>{_CHANGE}}"
        lines += [plain(group, "bold $primary").truncate(names, ellipsis=True, pad=True) + muted(columns)]
        lines += map(line, members)
    return lines


def mover_lines(comparison: Comparison, width: int) -> list[Content]:
    """What differs in the setup, and the modules and kernels that moved most."""
    lines = [Content(""), Content.styled("Setup", "bold $primary")]
    for setting in comparison.differences:
        lines += wrapped(muted(f"{setting.label}: ") + plain(f"{setting.a} → {setting.b}"), width)
    lines += [] if comparison.differences else [muted("No recorded setting differs.")]
    return [*lines, Content(""), *table_lines((*comparison.modules, *comparison.kernels), width)]
