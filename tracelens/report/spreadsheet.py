"""CSV: one table, whose `record` column says what each row is."""

import csv
import io
import unicodedata
from collections.abc import Iterable, Iterator

from tracelens.advice.diagnosis import Diagnosis
from tracelens.compare import Comparison
from tracelens.model.units import printable
from tracelens.report.comparison_document import comparison_document
from tracelens.report.documents import Document, buckets_document, recommendations_document
from tracelens.report.trend_document import trend_document
from tracelens.report.tuning import TRIAL_COLUMNS, tuning_document
from tracelens.trend.history import History
from tracelens.tuning.judgement import Judgement

RUN_COLUMNS = (
    "record", "run", "number", "kind", "name",
    "gain_us", "gain_low_us", "gain_high_us", "basis", "extra_memory_bytes", "fits",
    "axis", "phase", "step_kind", "micro_batch", "shape", "dtype", "members", "payload_bytes", "transfer_us",
    "transfer_is_bound", "exposed_us", "peer_wait_us", "packing_us", "lead_us", "bus_bandwidth_gbps", "efficiency",
    "cause", "flags", "note", "stage", "purpose", "occasional",
)  # fmt: skip
TREND_COLUMNS = (
    "record", "label", "iteration", "step_us", "compute_us", "exposed_comm_us", "exposed_copy_us", "idle_us",
    "bus_bandwidth_gbps", "transfer_is_bound", "peak_allocated_bytes", "peak_reserved_bytes", "stragglers",
    "stragglers_known", "comparable", "world_size", "recorded_ranks", "mesh", "collectives_per_step", "synthetic",
    "figure", "kind", "last", "unit", "before", "after", "part", "note",
)  # fmt: skip
COMPARISON_COLUMNS = (*RUN_COLUMNS[:5], "unit", "a", "b", "change", *RUN_COLUMNS[5:])


def run_csv(diagnosis: Diagnosis) -> str:
    return _table(RUN_COLUMNS, _run_records(diagnosis, diagnosis.analysis.run.label))


def comparison_csv(comparison: Comparison) -> str:
    body = comparison_document(comparison)
    records = [
        {"record": "verdict", "kind": body["verdict"], "note": body["sentence"]},
        *({**row, "record": "figure", "kind": row["key"], "name": row["label"]} for row in body["figures"]),
        *map(_bar_record, body["waterfall"]),
        *({**row, "record": "module"} for row in body["modules"]),
        *({**row, "record": "kernel"} for row in body["kernels"]),
        *_run_records(comparison.a, comparison.label_a),
        *_run_records(comparison.b, comparison.label_b),
    ]
    return _table(COMPARISON_COLUMNS, records)


def tuning_csv(judgement: Judgement) -> str:
    return _table(TRIAL_COLUMNS, tuning_document(judgement)["trials"])


def trend_csv(history: History) -> str:
    body = trend_document(history)
    records = [
        {"record": "verdict", "kind": body["verdict"], "note": body["sentence"]},
        *({**row, "record": "recording", "stragglers": _late_ranks(row)} for row in body["recordings"]),
        *(
            {**row, "record": "change", "label": row["first"], "bus_bandwidth_gbps": None, "note": row["sentence"]}
            for row in body["changes"]
        ),
        *({**row, "record": state, "note": row["cause"]} for state in ("waiting", "broken") for row in body[state]),
    ]
    return _table(TREND_COLUMNS, records)


def _late_ranks(recording: Document) -> str:
    return " ".join(str(late["rank"]) for late in recording["stragglers"])


def _bar_record(bar: Document) -> Document:
    named = {"kind": bar["key"], "name": bar["label"], "change": bar["change_us"]}
    return {**bar, **named, "record": "waterfall", "unit": "us"}


def _run_records(diagnosis: Diagnosis, label: str) -> Iterator[Document]:
    for number, recommendation in enumerate(recommendations_document(diagnosis)["recommendations"], 1):
        low, high = recommendation["gain_range_us"]
        named = {
            "name": recommendation["title"],
            "gain_low_us": low,
            "gain_high_us": high,
            "note": " ".join(recommendation["evidence"]),
        }
        yield {**recommendation, **named, "record": "recommendation", "run": label, "number": number}
    for number, bucket in enumerate(buckets_document(diagnosis)["buckets"], 1):
        named = {"name": bucket["module"], "flags": " ".join(bucket["flags"])}
        yield {**bucket, **named, "record": "bucket", "run": label, "number": number}


def _table(columns: tuple[str, ...], records: Iterable[Document]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows([_cell(record.get(name)) for name in columns] for record in records)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after each.
    return ";".join(f"'{part}" if _is_formula(part) else part for part in printable(value).split(";"))


def _is_formula(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).lstrip('" ').startswith(("=", "+", "-", "@"))
