"""A critical path as a JSON body."""

from tracelens.model.units import microseconds
from tracelens.report.pages.critical_path import caveats, headline, labelled_segments
from tracelens.report.sheets import Row
from tracelens.whatif.critical_path import KINDS, CriticalPath


def critical_path_document(path: CriticalPath) -> Row:
    segments = [
        {"rank": rank, "kind": kind, "name": name, "module": module}
        | {"start_us": microseconds(start), "duration_us": microseconds(end - start)}
        for rank, kind, name, module, start, end in labelled_segments(path).rows()
    ]
    return critical_path_sums(path) | {"segments": segments}


def critical_path_sums(path: CriticalPath) -> Row:
    def sums(by: str) -> list[Row]:
        return [
            {by: row[by]} | {f"{name}_us": microseconds(row[name]) for name in ("time", *KINDS)}
            for row in path.sums(by).iter_rows(named=True)
        ]

    times = dict(path.sums("kind").select("kind", "time").rows())
    return {
        "step": path.step,
        "length_us": microseconds(path.length),
        "headline": headline(path),
        "declined": path.declined,
        "caveats": caveats(path),
        "unexplained_us": microseconds(path.unexplained),
        "by_kind_us": {kind: microseconds(times.get(kind, 0)) for kind in KINDS},
        "by_rank": sums("rank"),
        "by_module": sums("module"),
    }
