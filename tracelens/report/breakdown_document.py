"""A breakdown, and the hardware's use, as JSON bodies."""

from tracelens.analysis.breakdown import Breakdown
from tracelens.analysis.hardware_use import HardwareUse
from tracelens.model.units import microseconds
from tracelens.report.sheets import Row


def breakdown_document(breakdown: Breakdown) -> Row:
    analysis = breakdown.analysis
    repeated = (row for row in breakdown.folded.iter_rows(named=True) if row["blocks"] > 1)
    return {
        "by": breakdown.by,
        "within": dict(breakdown.within),
        "step_us": microseconds(analysis.times.span),
        "rows": [_row(row) for row in breakdown.rows.iter_rows(named=True)],
        "folded": [
            _row(row)
            | {"blocks": row["blocks"], "block_range_us": [microseconds(row[f"time_{end}"]) for end in ("low", "high")]}
            for row in repeated
        ],
        "hardware": hardware_document(analysis.hardware_use),
    }


def _row(row: Row) -> Row:
    times = {f"{name}_us": microseconds(row[name]) for name in ("time", "forward", "backward", "recomputed")}
    times["exposed_comm_us"] = microseconds(row["exposed"])
    return {
        "name": row["name"],
        "calls": row["calls"],
        **times,
        **{key: row[key] for key in ("flops", "tflops", "peak_share")},
    }


def hardware_document(use: HardwareUse) -> Row:
    names = ("flops", "recomputed_flops", "kernel_tflops", "counted_share", "counted_product_share", "is_lower_bound")
    return rates(use) | {name: getattr(use, name) for name in names} | {"peak_tflops": use.peaks}


def rates(use: HardwareUse) -> Row:
    return {"mfu": use.mfu, "tflops": use.tflops, "tokens_per_second": use.tokens_per_second}
