"""A job's recordings over time, as a JSON body."""

from tracelens.model.units import microseconds
from tracelens.report.documents import Document, straggler_document
from tracelens.report.pages import trend_sentences as sentences
from tracelens.trend.changes import PARTS, Change
from tracelens.trend.history import History
from tracelens.trend.recording import Recording


def trend_document(history: History) -> Document:
    headline, details = sentences.answer(history)
    main = history.main
    return {
        "job": str(history.job),
        "verdict": history.verdict,
        "headline": headline,
        "sentence": " ".join((headline, *details)),
        "noise": main and main.noise,
        "resolution": main and main.resolution,
        "recordings": [_recording(history, recording) for recording in history.recordings],
        "changes": [_change(change) for change in history.changes],
        "late_ranks": [
            {
                "ranks": list(late.ranks),
                "recordings": [recording.label for recording in late.recordings],
                "out_of": late.out_of,
                "cost_us": microseconds(late.cost),
                "doing": late.doing,
            }
            for series in history.series
            for late in series.late_ranks
        ],
        **{
            key: [
                {"label": entry.label, "cause": entry.cause} for entry in history.left_out if entry.waiting == waiting
            ]
            for key, waiting in (("waiting", True), ("broken", False))
        },
    }


def _recording(history: History, recording: Recording) -> Document:
    bus, setup = recording.bus, recording.setup
    return {
        "label": recording.label,
        "iteration": recording.iteration,
        "step_us": microseconds(recording.times.span),
        **{f"{part}_us": microseconds(getattr(recording.times, part)) for part in PARTS},
        "bus_bandwidth_gbps": bus and bus.bandwidth,
        "bus_axis": bus and bus.axis,
        "bus_kind": bus and bus.kind.value,
        "transfer_is_bound": bus and bus.is_bound,
        "peak_allocated_bytes": recording.peak_allocated,
        "peak_reserved_bytes": recording.peak_reserved,
        "stragglers": [straggler_document(late) for late in recording.stragglers],
        "stragglers_known": recording.stragglers_known,
        "comparable": history.is_comparable(recording),
        "world_size": setup.world_size,
        "recorded_ranks": setup.ranks,
        "device": setup.device,
        "mesh": setup.mesh,
        "collectives_per_step": setup.collectives,
        "synthetic": recording.synthetic,
        "warnings": list(recording.warnings),
    }


def _change(change: Change) -> Document:
    unit, convert = ("us", microseconds) if change.figure == "step" else ("bytes", round)
    return {
        "figure": change.figure,
        "kind": change.kind,
        "first": change.first.label,
        "last": change.last.label,
        "unit": unit,
        "before": convert(change.before),
        "after": convert(change.after),
        "ratio": change.after / change.before,
        "part": change.parts[0][0] if change.parts else None,
        "parts": [
            {"name": name, "before_us": microseconds(before), "after_us": microseconds(after)}
            for name, before, after in change.parts
        ],
        "bus_bandwidth_gbps": change.bandwidth and list(change.bandwidth),
        "newly_late": list(change.newly_late),
        "sentence": sentences.change_sentence(change),
    }
