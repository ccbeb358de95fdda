"""Reports to paste into a pull request: the answer first, and the evidence folded away."""

import re
from collections.abc import Iterable, Iterator

from tracelens import __version__
from tracelens.advice.diagnosis import Diagnosis
from tracelens.compare import Comparison
from tracelens.model.units import printable
from tracelens.report import comparison_sheets, run_sheets
from tracelens.report.sheets import LONGEST_NAME, Line, Sheet, Style, shorten
from tracelens.report.tuning import command_line, trials_sheet
from tracelens.tuning.judgement import Judgement

MOST_ROWS, MOST_WARNINGS = 12, 8
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])|^[-+#=](?=[-+#= ]|$)")
_LIST_NUMBER = re.compile(r"^(\d+)([.)])(?= |$)")
# GitHub makes mentions, references, links and emoji of these even when they are escaped. A word joiner stops it.
_LINKED = re.compile(r"@(?=\w)|#(?=\d)|:(?=//|[\w+-]+:)|\bwww(?=\.)|\bGH(?=-\d)", re.IGNORECASE)


def escape(text: object) -> str:
    escaped = _LIST_NUMBER.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", shorten(text).strip()))
    return _LINKED.sub(r"\g<0>&#8288;", escaped)


def run_markdown(diagnosis: Diagnosis) -> str:
    analysis, verdict = diagnosis.analysis, diagnosis.verdict
    return _joined(
        f"## tracelens: {_code(analysis.run.label)}",
        _lead(verdict.headline, verdict.details),
        escape(run_sheets.facts(analysis)),
        *_warnings(analysis.warnings),
        *_table(run_sheets.partition(analysis)),
        "### What to change",
        *_recommendations(diagnosis),
        *_section(run_sheets.causes(analysis)),
        *_section(run_sheets.idle_causes(analysis)),
        *_section(run_sheets.stages(analysis)),
        *_section(run_sheets.stragglers(diagnosis)),
        *_section(run_sheets.memory(analysis)),
        *_folded(run_sheets.traffic(analysis)),
        *_folded(run_sheets.most_exposed_buckets(analysis, MOST_ROWS)),
        *_folded(run_sheets.ranks(analysis, MOST_ROWS)),
        *_folded(run_sheets.steps(analysis, MOST_ROWS)),
        *_folded(run_sheets.health(analysis)),
    )


def comparison_markdown(comparison: Comparison) -> str:
    runs = (("A", comparison.label_a, comparison.a), ("B", comparison.label_b, comparison.b))
    setup = comparison_sheets.settings(comparison)
    return _joined(
        f"## tracelens: {_code(comparison.label_a)} to {_code(comparison.label_b)}",
        _lead(comparison.headline, comparison.details),
        "\n".join(f"- **{side}** {_code(name)}: {escape(run_sheets.facts(own.analysis))}" for side, name, own in runs),
        *_warnings(comparison.warnings),
        *_section(comparison_sheets.waterfall(comparison)),
        *_section(comparison_sheets.plan(comparison)),
        escape(comparison.plan.sentence) if comparison.plan else "",
        *_section(comparison_sheets.figures(comparison)),
        *_folded(comparison_sheets.modules(comparison)),
        *_folded(comparison_sheets.kernels(comparison)),
        *(_section(setup) if comparison.differences else _folded(setup)),
        "<details><summary>What to change next in B</summary>",
        *_recommendations(comparison.b),
        "</details>",
    )


def tuning_markdown(label: str, judgement: Judgement) -> str:
    command = _code(command_line(judgement))
    return _joined(
        f"## tracelens: {_code(label)}", escape(judgement.verdict), command, *_table(trials_sheet(judgement))
    )


def _joined(*blocks: str) -> str:
    return "\n\n".join([*filter(None, blocks), f"<sub>tracelens {__version__}</sub>\n"])


def _lead(headline: str, details: Iterable[str]) -> str:
    return " ".join([f"**{escape(headline)}**", *map(escape, details)])


def _warnings(warnings: Iterable[str]) -> Iterator[str]:
    lines = [f"> - {escape(warning)}" for warning in warnings]
    if len(lines) > MOST_WARNINGS:
        lines[MOST_WARNINGS:] = [f"> - And {len(lines) - MOST_WARNINGS:,} more."]
    if lines:
        yield "\n".join(["> [!WARNING]", *lines])


def _recommendations(diagnosis: Diagnosis) -> Iterator[str]:
    for number, own in enumerate(diagnosis.recommendations, 1):
        gain = f"Occasional: {own.occurrence_text}" if own.occasional else f"Gains {own.gain_text} a step, {own.basis}"
        gain = "; ".join(filter(None, (gain, run_sheets.memory_cost(own))))
        yield f"**{number}. {escape(own.title)}.** {escape(gain)}."
        yield "\n".join(f"- {escape(text)}" for text in (*own.evidence, *(f"Note: {text}" for text in own.caveats)))
        if own.snippet:
            code = "\n".join(map(printable, own.snippet.split("\n")))
            fence = _ticks(code, 3)
            yield f"{fence}python\n{code}\n{fence}"
    yield escape(run_sheets.closing_words(diagnosis))


def _section(sheet: Sheet) -> Iterator[str]:
    if sheet:
        yield f"### {sheet.title}"
        yield from _table(sheet)


def _folded(sheet: Sheet) -> Iterator[str]:
    if sheet:
        yield from (f"<details><summary>{sheet.title}</summary>", *_table(sheet), "</details>")


def _table(sheet: Sheet) -> Iterator[str]:
    if not sheet:
        return
    rows = [
        [name for name, _ in sheet.columns],
        ["--:" if style == "number" else "---" for _, style in sheet.columns],
        *(
            [_cell(cell, style, own) for cell, (_, style) in zip(own.cells, sheet.columns, strict=True)]
            for own in sheet.lines
        ),
    ]
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    yield escape(sheet.note)


def _cell(text: str, style: Style, line: Line) -> str:
    if not text.strip():
        return ""
    if style == "name":
        return _code(text).replace("|", r"\|")
    return f"**{escape(text)}**" if line.tone in ("heading", "total") and style != "remark" else escape(text)


def _code(text: str) -> str:
    name = shorten(text, LONGEST_NAME)
    ticks, space = _ticks(name, 1), " " * ("`" in name or not name)
    return f"{ticks}{space}{name}{space}{ticks}"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])
