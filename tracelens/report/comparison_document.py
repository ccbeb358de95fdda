"""A comparison as a JSON body. Times are microseconds, sizes are bytes, and what is unknown is null."""

from dataclasses import asdict

from tracelens.compare import Comparison, Row
from tracelens.model.units import microseconds
from tracelens.report.documents import Document

_UNITS = {"time": "us", "bytes": "bytes", "count": "count", "bandwidth": "gbps", "share": "share", "tflops": "tflops"}


def comparison_document(comparison: Comparison) -> Document:
    a, b, noise = comparison.a.analysis, comparison.b.analysis, comparison.noise
    return {
        "runs": {"a": comparison.label_a, "b": comparison.label_b},
        "verdict": comparison.verdict,
        "sentence": comparison.sentence,
        "step_us": {"a": microseconds(comparison.step_a), "b": microseconds(comparison.step_b)},
        "exposed_comm_us": {"a": microseconds(a.times.exposed_comm), "b": microseconds(b.times.exposed_comm)},
        "ratio": comparison.ratio,
        "noise": {
            "margin_us": microseconds(noise.margin),
            "too_few_steps": noise.too_few,
            "samples_us": {"a": [*map(microseconds, noise.samples_a)], "b": [*map(microseconds, noise.samples_b)]},
            "steps_per_sample": {"a": a.typical.cycle, "b": b.typical.cycle},
        },
        "waterfall": [
            {
                "key": bar.key,
                "label": bar.label,
                "change_us": microseconds(bar.change),
                "basis": bar.basis,
                "note": bar.note,
            }
            for bar in comparison.waterfall
        ],
        "figures": [{"key": row.key, "label": row.label, **_values(row)} for row in comparison.rows],
        "modules": [{"name": row.label, **_values(row)} for row in comparison.modules],
        "kernels": [{"name": row.label, **_values(row)} for row in comparison.kernels],
        "setup": [{"name": row.label, "a": row.a, "b": row.b, "differs": row.differs} for row in comparison.settings],
        "plan": asdict(comparison.plan) if comparison.plan else None,
    }


def _values(row: Row) -> Document:
    values = {"a": row.a, "b": row.b, "change": row.change}
    if row.unit == "time":
        values = {name: microseconds(value) for name, value in values.items()}
    return {"unit": _UNITS[row.unit], **values, "note": row.note}
