"""What the HTML and Markdown reports say about one run."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tracelens.advice import wording
from tracelens.advice.diagnosis import Diagnosis
from tracelens.advice.recommendation import Recommendation
from tracelens.analysis import Analysis
from tracelens.analysis.buckets import Flag
from tracelens.compare.rows import signed
from tracelens.model.units import bus_bandwidth, count, duration, percent, ranges, size, transfer
from tracelens.report.sheets import Sheet, line, numbers, sheet

NEGLIGIBLE = 0.002  # of the step
MOST_NOTES = 30


def is_synthetic(analysis: Analysis) -> bool:
    return any(note.code == "synthetic" for note in analysis.health)


def facts(analysis: Analysis) -> str:
    run, counted = analysis.run, analysis.typical.counted
    parts = (
        "synthetic" if is_synthetic(analysis) else None,
        f"{len(run.ranks):,} of {count(run.world_size, 'rank')}",
        run.first.info.device,
        None if run.flavour == "other" else run.flavour,
        analysis.mesh,
        f"step{'s' * (len(counted) > 1)} {ranges(counted)}" if run.first.info.step_source != "whole trace" else None,
    )
    return " · ".join(filter(None, parts))


def memory_cost(own: Recommendation) -> str:
    if own.extra_memory is None:
        return ""
    peak = f", peak {size(own.predicted_peak)}" if own.predicted_peak else ""
    return f"memory {signed(own.extra_memory, 'bytes')}{peak}{'' if own.fits else ': over the budget'}"


def closing_words(diagnosis: Diagnosis) -> str:
    """What follows the recommendations."""
    found, budget = diagnosis.recommendations, diagnosis.budget
    words = [diagnosis.schedule_note or ("" if found else "Nothing clearly gains.")]
    if any(own.basis == "predicted" for own in found):
        if (error := diagnosis.predictor.unchanged.replay_error) is not None:
            words.append(f"Predictions come from a replay that misses the unchanged step by {abs(error):.1%}.")
        words.append(f"The memory budget is +{size(budget.extra)} ({budget.reason}).")
    if len(found) > 1:
        but = ", except on top of the schedule change" * any(own.follows_schedule for own in found)
        words.append(f"Gains overlap, so they do not add up{but}.")
    return " ".join(filter(None, words))


def partition(analysis: Analysis) -> Sheet:
    times = analysis.times
    parts = {
        "compute": times.compute,
        "exposed communication": times.exposed_comm,
        "exposed copies": times.exposed_copy,
        "idle": times.idle,
    }
    lines = [line(name, duration(time), percent(time / times.span)) for name, time in parts.items() if time]
    return sheet("A typical step", [("part", "text"), *numbers("a step", "share")], lines)


def causes(analysis: Analysis) -> Sheet:
    return _why("Why communication is exposed", analysis.causes, wording.CAUSES, analysis)


def idle_causes(analysis: Analysis) -> Sheet:
    return _why("Why the device is idle", analysis.idle_causes, wording.IDLE_CAUSES, analysis)


def _why(title: str, times: Mapping[Any, float], meanings: Mapping[Any, str], analysis: Analysis) -> Sheet:
    span, longest = analysis.times.span, max([0, *analysis.causes.values(), *analysis.idle_causes.values()])
    lines = [
        line(wording.label(cause), duration(time), percent(time / span), meanings[cause], share=time / longest)
        for cause, time in times.items()
        if time > NEGLIGIBLE * span
    ]
    return sheet(title, [("cause", "text"), *numbers("a step", "share"), ("meaning", "remark")], lines)


def traffic(analysis: Analysis) -> Sheet:
    lines = [
        line(
            row["axis"],
            wording.label(row["kind"]),
            f"{row['count']:,.1f}".removesuffix(".0"),
            size(row["payload"]),
            transfer(row["transfer"], row["transfer_is_bound"]),
            duration(row["exposed"]),
            bus_bandwidth(row["bus_bandwidth"], row["transfer_is_bound"]),
        )
        for row in analysis.traffic.sort("exposed", descending=True, maintain_order=True).head(40).to_dicts()
    ]
    headings = numbers("calls", "payload", "transfer", "exposed", "bus bandwidth")
    return sheet("Traffic in a step", [("group", "text"), ("kind", "text"), *headings], lines)


def fits(analysis: Analysis) -> Sheet:
    lines = [
        line(
            fit.axis,
            wording.label(fit.kind),
            duration(fit.alpha),
            bus_bandwidth(fit.bus_bandwidth, fit.is_bound),
            size(fit.knee),
            fit.basis,
        )
        for fit in list(analysis.fits.values())[:40]
    ]
    headings = numbers("latency", "bus bandwidth", "90% of it from")
    return sheet("Cost of a collective", [("group", "text"), ("kind", "text"), *headings, ("basis", "remark")], lines)


def most_exposed_buckets(analysis: Analysis, most: int) -> Sheet:
    table = analysis.buckets
    title = f"The {most:,} most exposed of {len(table):,} buckets" if len(table) > most else "Buckets, by exposed time"
    return _buckets(analysis, title, table.sort("exposed", descending=True, maintain_order=True).head(most))


def buckets_in_order(analysis: Analysis, most: int) -> Sheet:
    table = analysis.buckets
    title = f"All {count(len(table), 'bucket')} in issue order"
    if len(table) > most:
        title = f"The first {most:,} of {len(table):,} buckets in issue order; a CSV report has all"
    return _buckets(analysis, title, table.head(most))


def _buckets(analysis: Analysis, title: str, shown: pl.DataFrame) -> Sheet:
    several_axes, micro_batches = (analysis.buckets[name].n_unique() > 1 for name in ("axis", "micro_batch"))
    lines = [
        line(
            row["step"] if len(analysis.typical.kinds) > 1 else None,
            row["stage"],
            row["axis"] if several_axes else None,
            wording.label(row["kind"]),
            (row["phase"] or "") + (f" {(row['micro_batch'] or 0) + 1}" if micro_batches else ""),
            row["module"] or row["label"] + (f" [{row['shape']}]" if row["shape"] else ""),
            size(row["payload"]),
            transfer(row["transfer"], row["transfer_is_bound"]),
            duration(row["exposed"]),
            percent(row["efficiency"]),
            ", ".join(map(wording.label, filter(None, [row["cause"], *row["flags"]]))),
        )
        for row in shown.iter_rows(named=True)
    ]
    flagged = {flag for flags in shown["flags"].to_list() for flag in flags}
    note = " ".join(f"{wording.label(flag).capitalize()}: {wording.FLAGS[flag]}." for flag in Flag if flag in flagged)
    headings = numbers("payload", "transfer", "exposed", "efficiency")
    place = ("step", "stage", "group", "kind", "phase")
    return sheet(
        title,
        [*((name, "text") for name in place), ("bucket", "name"), *headings, ("cause, flags", "remark")],
        lines,
        note,
    )


def stragglers(diagnosis: Diagnosis) -> Sheet:
    lines = [
        line(
            own.rank,
            ranges(own.steps) + " (occasional)" * own.occasional,
            duration(own.lag),
            duration(own.peer_wait),
            f"{'' if own.cost_is_replayed else 'about '}{duration(own.cost)}{own.sharing}",
            own.doing or "unknown",
        )
        for own in diagnosis.stragglers[:12]
    ]
    headings = numbers("late by", "peers wait", "costs a step")
    return sheet("Stragglers", [("rank", "text"), ("in step", "text"), *headings, ("doing", "remark")], lines)


_TIMES = {"span": "step time", "compute": "compute", "exposed_comm": "exposed", "idle": "idle"}


def stages(analysis: Analysis) -> Sheet:
    lines = [
        line(stage, ranges(members), f"{calls:,.0f}", *map(duration, times))
        for stage, members, calls, *times in analysis.stage_times.select(
            "stage", "ranks", "collectives", *_TIMES
        ).rows()
    ]
    headings = numbers("collectives", *_TIMES.values())
    return sheet("A typical step on each pipeline stage", [("stage", "text"), ("ranks", "text"), *headings], lines)


def ranks(analysis: Analysis, most: int) -> Sheet:
    table, title = analysis.rank_times, "A typical step on each rank"
    if len(table) > most:
        ordered = table.sort("exposed_comm", "rank")
        table = ordered.head(most // 2).vstack(ordered.tail(most // 2))
        title = f"The least and the most exposed of {len(ordered):,} ranks"
    peaks = {peak.rank: size(peak.allocated) for peak in analysis.memory_peaks}
    lines = [
        line(rank, *map(duration, times), peaks.get(rank)) for rank, *times in table.select("rank", *_TIMES).rows()
    ]
    return sheet(title, [("rank", "text"), *numbers(*_TIMES.values(), "peak memory")], lines if len(lines) > 1 else [])


def steps(analysis: Analysis, most: int) -> Sheet:
    table, typical = analysis.mean_step_times, analysis.typical
    kinds = {step: kind.collectives for kind in typical.kinds for step in kind.steps}
    lines = []
    for step, partial, compiles, *times in table.select("step", "partial", "compiles", *_TIMES).head(most).rows():
        flags = ["partial"] * partial + ["compiles"] * compiles + ["left out"] * (step not in kinds)
        remark = ", ".join(flags) or (count(kinds[step], "collective") if typical.cycle > 1 else "")
        lines.append(line(step, *map(duration, times), remark))
    title = "Steps" if len(table) <= most else f"The first {most:,} of {len(table):,} steps"
    return sheet(title, [("step", "text"), *numbers(*_TIMES.values()), ("", "remark")], lines if len(lines) > 1 else [])


def memory(analysis: Analysis) -> Sheet:
    lines = []
    for peak in analysis.memory_peaks[:1]:
        where = ", ".join(filter(None, (f"rank {peak.rank}", peak.phase, peak.op)))
        of_device = f"of {size(peak.capacity)}" if peak.capacity else "the capacity is not recorded"
        lines.append(line("peak allocated", size(peak.allocated), where))
        if peak.reserved:
            unused = f"{percent(peak.fragmentation)} of it is unused even at the peak"
            lines.append(line("peak reserved", size(peak.reserved), unused))
        lines.append(line("headroom", size(peak.headroom), of_device))
    if not lines:
        lines.append(line("peak allocated", size(None), "no device memory is recorded; use profile_memory=True"))
    if analysis.peak_in_flight:
        meaning = "inferred from the collectives: gathered parameters and unreduced gradients"
        lines.append(line("peak in flight", size(analysis.peak_in_flight), meaning))
    return sheet("Memory", [("figure", "text"), ("size", "number"), ("", "remark")], lines)


def health(analysis: Analysis) -> Sheet:
    notes = analysis.health
    lines = [
        line(note.level.replace("info", "note"), note.message, note.fix, tone="worse" * (note.level == "warning"))
        for note in notes[:MOST_NOTES]
    ]
    more = f"And {len(notes) - MOST_NOTES:,} more: a JSON report has all." if len(notes) > MOST_NOTES else ""
    return sheet("What the traces lack", [("", "text"), ("finding", "text"), ("what to do", "remark")], lines, more)
