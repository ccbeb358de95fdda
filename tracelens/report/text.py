"""Results for a plain terminal. Every string goes through `Text`, so nothing from a trace is markup."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from tracelens.advice import wording
from tracelens.advice.diagnosis import Diagnosis
from tracelens.advice.recommendation import Recommendation
from tracelens.analysis import Analysis
from tracelens.analysis.buckets import Flag
from tracelens.analysis.costmodel import Fit
from tracelens.analysis.exposure import Times
from tracelens.model.terms import IdleCause
from tracelens.model.units import bus_bandwidth, count, duration, error, percent, printable, ranges, size, transfer
from tracelens.report import palette
from tracelens.whatif import Prediction

BAR_WIDTH = 60
MOST_ROWS = 12
NEGLIGIBLE = 0.002  # of the step


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def _table(
    title: str, left: Sequence[str], right: Sequence[str], rows: Sequence[Sequence[object]], last: str = ""
) -> Group:
    columns = [Column(name, overflow="fold") for name in left]
    columns += [Column(name, justify="right", no_wrap=True) for name in right]
    table = Table(*columns, *([Column(last)] if last else []), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.header_style, table.padding, table.collapse_padding = "dim", (0, 1, 0, 0), True
    for row in rows:
        table.add_row(*map(_text, row))
    return Group(Text(), _text(title, "bold"), table)


def _heading(analysis: Analysis) -> Text:
    run = analysis.run
    facts = (
        f"{len(run.ranks):,} of {count(run.world_size, 'rank')}",
        run.first.info.device,
        run.flavour,
        analysis.mesh,
        f"step {ranges(analysis.typical.counted)}",
        "synthetic" if any(note.code == "synthetic" for note in analysis.health) else None,
    )
    return _text(run.label, "bold") + _text("  " + " · ".join(filter(None, facts)), "dim")


def _partition(times: Times) -> Iterator[Text]:
    parts = (
        (palette.COMPUTE, times.compute),
        (palette.EXPOSED, times.exposed_comm),
        (palette.COPY, times.exposed_copy),
        (palette.IDLE, times.idle),
    )
    bar, legend, reached = Text(), [], 0.0
    for mark, time in parts:
        reached += time
        bar.append(mark.glyph * (round(BAR_WIDTH * reached / (times.span or 1)) - len(bar)), mark.on_dark)
        if time:
            legend.append(Text(mark.glyph, mark.on_dark) + Text(f" {mark.label} {duration(time)}", "default"))
    yield bar
    yield Text("  ").join(legend)


def _why(title: str, causes: Mapping[Any, float], meanings: Mapping[Any, str], span: float) -> Iterator[Group]:
    rows = [
        (wording.label(cause), duration(time), percent(time / span), meanings[cause])
        for cause, time in causes.items()
        if time > NEGLIGIBLE * span
    ]
    if rows:
        yield _table(title, ["cause"], ["a step", "share"], rows, "meaning")


def summary_text(diagnosis: Diagnosis) -> RenderableType:
    analysis, verdict = diagnosis.analysis, diagnosis.verdict
    idle_meanings = dict(wording.IDLE_CAUSES)
    if len(analysis.host_syncs):
        idle_meanings[IdleCause.HOST_SYNC] += f" ({analysis.host_syncs['op'][0] or analysis.host_syncs['call'][0]})"
    parts: list[RenderableType] = [
        _heading(analysis),
        Text(),
        _text(verdict.headline, "bold") + _text("".join(f" {detail}" for detail in verdict.details), "not bold"),
        Text(),
        *_partition(analysis.times),
        *_why("Why communication is exposed", analysis.causes, wording.CAUSES, analysis.times.span),
        *_why("Why the device is idle", analysis.idle_causes, idle_meanings, analysis.times.span),
        *_traffic(analysis),
        *_stragglers(diagnosis),
        *_ranks_and_steps(analysis),
        *_memory(analysis),
    ]
    if notes := [note for note in analysis.health if note.level == "info"]:
        parts += [Text(), *(_text(f"note: {note}", "dim") for note in notes)]
    return Group(*parts)


def _traffic(analysis: Analysis) -> Iterator[Group]:
    rows = [
        (
            row["axis"],
            wording.label(row["kind"]),
            f"{row['count']:,.4g}",
            size(row["payload"]),
            transfer(row["transfer"], row["transfer_is_bound"]),
            duration(row["exposed"]),
            bus_bandwidth(row["bus_bandwidth"], row["transfer_is_bound"]),
        )
        for row in analysis.traffic.iter_rows(named=True)
    ]
    if rows:
        yield _table("Traffic in a step", ["group", "kind"], ["calls", "payload", "transfer", "exposed", "bus"], rows)


def _stragglers(diagnosis: Diagnosis) -> Iterator[Group]:
    rows = [
        (
            own.rank,
            ranges(own.steps) + " (occasional)" * own.occasional,
            duration(own.lag),
            duration(own.peer_wait),
            duration(own.cost) + own.sharing,
            own.doing or "unknown",
        )
        for own in diagnosis.stragglers[:MOST_ROWS]
    ]
    if rows:
        yield _table("Stragglers", ["rank", "in step"], ["late by", "peers wait", "costs a step"], rows, "doing")
        if why := diagnosis.stragglers[0].why_this_cost:
            yield Group(_text(why, "dim"))


def _ranks_and_steps(analysis: Analysis) -> Iterator[Group]:
    names, headings = ("span", "compute", "exposed_comm", "idle"), ["step time", "compute", "exposed", "idle"]
    if len(stages := analysis.stage_times):
        rows: list[tuple[object, ...]] = [
            (stage, ranges(members), f"{calls:,.0f}", *map(duration, times))
            for stage, members, calls, *times in stages.select("stage", "ranks", "collectives", *names).rows()
        ]
        yield _table("Pipeline stages", ["stage", "ranks"], ["collectives", *headings], rows)
    ranks = analysis.rank_times
    if len(ranks) > 1:
        title = "Ranks"
        if len(ranks) > MOST_ROWS:
            ordered = ranks.sort("exposed_comm", "rank")
            ranks = ordered.head(MOST_ROWS // 2).vstack(ordered.tail(MOST_ROWS // 2))
            title = f"Ranks: the least and the most exposed of {len(ordered):,}"
        rows = [(rank, *map(duration, times)) for rank, *times in ranks.select("rank", *names).rows()]
        yield _table(title, ["rank"], headings, rows)
    steps, typical = analysis.mean_step_times, analysis.typical
    kinds = {step: kind.collectives for kind in typical.kinds for step in kind.steps}

    def remark(step: int, partial: bool, compiles: bool) -> str:
        flags = ["partial"] * partial + ["compiles"] * compiles + ["left out"] * (step not in kinds)
        return ", ".join(flags) or (count(kinds[step], "collective") if typical.cycle > 1 else "")

    if len(steps) > 1:
        rows = [
            (step, *map(duration, times), remark(step, partial, compiles))
            for step, partial, compiles, *times in steps.select("step", "partial", "compiles", *names)
            .head(MOST_ROWS)
            .rows()
        ]
        title = "Steps" if len(steps) <= MOST_ROWS else f"Steps: the first {MOST_ROWS} of {len(steps):,}"
        yield _table(title, ["step"], headings, rows, " ")


def _memory(analysis: Analysis) -> Iterator[Text]:
    for peak in analysis.memory_peaks[:1]:
        where = "".join(f" in {place}" for place in (peak.phase, peak.op) if place)
        more = f"; {size(peak.reserved)} reserved" * bool(peak.reserved) + f" of {size(peak.capacity)}" * bool(
            peak.capacity
        )
        yield Text()
        yield _text("Memory  ", "bold") + _text(
            f"peak {size(peak.allocated)} on rank {peak.rank}{where}{more}.", "not bold"
        )


def buckets_text(diagnosis: Diagnosis, top: int = 0) -> RenderableType:
    """With `top`, only that many of the most exposed buckets."""
    analysis = diagnosis.analysis
    buckets = analysis.buckets
    if buckets.is_empty():
        return Group(_heading(analysis), Text(), Text("No step holds a collective."))
    title = f"{count(len(buckets), 'bucket')} in issue order"
    if 0 < top < len(buckets):
        title = f"The {top:,} most exposed of {title}; --top 0 lists all"
        buckets = buckets.top_k(top, by="exposed").sort("bucket")
    several_axes, several_kinds = buckets["axis"].n_unique() > 1, len(analysis.typical.kinds) > 1
    micro_batches, staged = buckets["micro_batch"].n_unique() > 1, bool(analysis.stages)
    rows = [
        (
            *[row["step"]] * several_kinds,
            *[row["stage"]] * staged,
            *[row["axis"]] * several_axes,
            wording.label(row["kind"]),
            row["phase"] + f" {row['micro_batch'] + 1}" * micro_batches,
            row["module"] or f"{row['label']}  {row['shape'] or ''}",
            size(row["payload"]),
            transfer(row["transfer"], row["transfer_is_bound"]),
            duration(row["exposed"]),
            percent(row["efficiency"]),
            ", ".join(map(wording.label, row["flags"])),
        )
        for row in buckets.iter_rows(named=True)
    ]
    left = [*["step"] * several_kinds, *["stage"] * staged, *["group"] * several_axes, "kind", "phase", "module"]
    parts: list[RenderableType] = [
        _heading(analysis),
        _table(title, left, ["payload", "transfer", "exposed", "effic."], rows, "flags"),
    ]
    flagged = set(buckets["flags"].explode().drop_nulls())
    parts += [_text(f"{wording.label(flag)}: {wording.FLAGS[flag]}", "dim") for flag in Flag if flag in flagged]
    if analysis.fits:
        headings = ["latency", "bus bandwidth", "90% from"]
        parts.append(
            _table("Cost of a collective", ["group", "kind"], headings, [*map(_fit, analysis.fits.values())], "basis")
        )
    if slowdown := analysis.slowdown:
        parts += [
            Text(),
            Text(f"The same kernels take {slowdown.ratio:.2f}× as long under overlap ({slowdown.kernels:,} compared)."),
        ]
    return Group(*parts)


def _fit(fit: Fit) -> tuple[str, ...]:
    spread = ""
    if fit.beta and fit.beta_range:
        spread = f" ±{percent((fit.beta_range[1] - fit.beta_range[0]) / 2 / fit.beta)}"
    speed = bus_bandwidth(fit.bus_bandwidth, fit.is_bound) + spread * bool(fit.bus_bandwidth)
    return fit.axis, wording.label(fit.kind), duration(fit.alpha), speed, size(fit.knee), fit.basis


def _code(snippet: str) -> Iterator[Text]:
    """Never wrapped or indented, so that it can be pasted."""
    if snippet:
        yield Text()
        yield Text("\n".join(map(printable, snippet.split("\n"))), "cyan", no_wrap=True, overflow="ignore")


def _memory_cost(extra: int, peak: int | None, fits: bool) -> str:
    text = f"{'+' if extra >= 0 else '-'}{size(abs(extra))}" + (f", peak {size(peak)}" if peak else "")
    return text if fits else f"{text}: OVER THE BUDGET"


def prediction_text(diagnosis: Diagnosis, prediction: Prediction) -> RenderableType:
    rows = [("measured", duration(prediction.measured))]
    rows.append(("replayed", f"{duration(prediction.replayed)} (error {error(prediction.replay_error)})"))
    if prediction.ratio is None or prediction.ratio_range is None:
        rows.append(("predicted", f"unknown: {prediction.declined}"))
    else:
        low, high = (duration(bound * prediction.measured) for bound in prediction.ratio_range)
        extra, budget = prediction.extra_memory or 0, diagnosis.budget
        rows += [
            ("predicted", f"{duration(prediction.predicted)} ({low} to {high}), {prediction.ratio:.2f}× the step time"),
            ("collectives", f"{prediction.baseline_collectives:,} → {prediction.collectives or 0:,} a step"),
            ("memory", _memory_cost(extra, budget.peak_with(extra), extra <= budget.extra)),
        ]
    table = Table.grid(Column(style="dim"), Column(), padding=(0, 2))
    for row in (*rows, *(("note", caveat) for caveat in prediction.caveats)):
        table.add_row(*map(_text, row))
    code = () if prediction.declined else _code(diagnosis.snippet(prediction.edit))
    return Group(_heading(diagnosis.analysis), Text(), _text(prediction.edit.title, "bold"), table, *code)


def recommendations_text(diagnosis: Diagnosis) -> RenderableType:
    parts: list[RenderableType] = [_heading(diagnosis.analysis), Text(), _text(diagnosis.verdict)]
    for number, own in enumerate(diagnosis.recommendations, 1):
        parts += [Text(), *_recommendation(number, own)]
    closing = [diagnosis.schedule_note or ("" if diagnosis.recommendations else "Nothing clearly gains.")]
    if any(own.basis == "predicted" for own in diagnosis.recommendations):
        budget = diagnosis.budget
        closing.append(f"Replay error {error(diagnosis.predictor.unchanged.replay_error)}.")
        closing.append(f"Memory budget +{size(budget.extra)} ({budget.reason}).")
    if len(diagnosis.recommendations) > 1:
        closing.append("Gains overlap, so they do not add up, except those marked “Then”.")
    return Group(*parts, Text(), _text(" ".join(filter(None, closing))))


def _recommendation(number: int, own: Recommendation) -> Iterator[RenderableType]:
    yield _text(f"{number}. {own.title}", "bold")
    memory = (
        "" if own.extra_memory is None else f" · memory {_memory_cost(own.extra_memory, own.predicted_peak, own.fits)}"
    )
    gain = f"Occasional: {own.occurrence_text}" if own.occasional else f"Gains {own.gain_text} a step"
    lines = [_text(f"{gain}{memory}", palette.HIDDEN.on_dark)]
    lines += [*map(_text, own.evidence), *(_text(caveat, palette.WARNING.on_light) for caveat in own.caveats)]
    yield Padding(Group(*lines), (0, 0, 0, 3), expand=False)
    yield from _code(own.snippet)
