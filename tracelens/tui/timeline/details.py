"""What the panels under the timeline say."""

from collections.abc import Iterator
from typing import Any

import polars as pl
from textual.content import Content

from tracelens.advice import wording
from tracelens.analysis import Analysis
from tracelens.model import units
from tracelens.model.terms import Cause, IdleCause, Role
from tracelens.model.units import duration, printable
from tracelens.tui.timeline.lanes import Pick, short_name

Fact = tuple[str, str]
LENGTH = pl.col("end") - pl.col("start")

_PEERS = 8
_ROLES = {
    Role.COMPUTE: "compute",
    Role.PACK: "packing, which counts as compute",
    Role.COMM: "communication",
    Role.BACKGROUND: "communication",
    Role.COPY: "copy",
}


def title(pick: Pick) -> Content:
    name = short_name(pick.row["name"] or "")
    if pick.lane.holds == "stretches":
        name = f"{'idle' if pick.row['idle'] else 'exposed'}: {name}"
    return Content(printable(name))


def facts(analysis: Analysis, pick: Pick) -> list[Fact]:
    """The most telling first, since a small terminal shows only a few."""
    row = pick.row
    when = [f"{duration(pick.end - pick.start)} from {pick.start / 1e6:,.3f} ms", f"rank {pick.rank}"]
    when += [f"step {row['step']}"] if row.get("step") is not None else []
    when += [row["phase"]] if row.get("phase") else []
    rows = [("time", " · ".join(when))]
    if pick.lane.holds == "stretches":
        words = wording.IDLE_CAUSES[IdleCause(row["cause"])] if row["idle"] else wording.CAUSES[Cause(row["cause"])]
        rows.append(("cause", words))
    elif pick.lane.holds == "work":
        rows += _work(row)
    elif pick.lane.holds == "host":
        rows += [(key, str(row[key])[:1000]) for key in ("call", "op", "thread", "name") if row.get(key) is not None]
    if row.get("collective") is not None:
        collective = analysis.collectives_of(pick.rank).row(row["collective"], named=True)
        if pick.lane.holds != "collectives":
            name = " ".join(filter(None, (wording.label(collective["kind"]), collective["module"])))
            rows.append(("part of", f"{name}, {duration(collective['end'] - collective['start'])}"))
        rows += _collective(analysis, collective)
        if pick.lane.holds == "collectives" and row["op"]:
            rows += [("carried by", short_name(row["op"])), ("role", f"communication: {row['reason']}")]
        rows += _arrivals(analysis, collective)
    return [(label, printable(text)) for label, text in rows]


def _arrivals(analysis: Analysis, row: dict[str, Any]) -> Iterator[Fact]:
    """The ranks that came last, and the one that came first."""
    if row["match"] is None or row["matched_ranks"] < 2:
        return
    peers = analysis.collectives.filter(match=row["match"]).sort("start", descending=True)
    shown = peers if len(peers) <= _PEERS else pl.concat([peers.head(_PEERS - 1), peers.tail(1)])
    for rank, start, end, exposed in shown.select("rank", "start", "end", "exposed").rows():
        late = start - peers["start"][-1]
        began = f"began {duration(late)} later" if late else "began first"
        yield f"rank {rank}", f"{began} · took {duration(end - start)} · exposed {duration(exposed)}"


def _work(row: dict[str, Any]) -> Iterator[Fact]:
    yield "role", f"{_ROLES[Role(row['role'])]}: {row['reason']}"
    if row["launch"] is not None:
        by = f" · {row['op']}" if row["op"] else ""
        yield "launched", f"{duration(row['start'] - row['launch'])} earlier · stream {row['stream']}{by}"
    if row["collective"] is None:
        yield "name", (row["name"] or "")[:1000]


def _collective(analysis: Analysis, row: dict[str, Any]) -> Iterator[Fact]:
    stretches = analysis.stretches.filter(rank=row["rank"], collective=row["collective"])
    causes = stretches.group_by("cause").agg(time=LENGTH.sum()).sort("time", "cause", descending=True).rows()
    why = ", ".join(f"{wording.label(cause)} {duration(time)}" for cause, time in causes)
    if len(causes) == 1:
        why = wording.label(causes[0][0])
    yield "exposed", f"{duration(row['exposed'])}: {why}" if causes else "none of it"

    if row["transfer_is_bound"]:
        yield "transfer", f"at most {duration(row['transfer'])} · peer wait unknown without comparable ranks"
    else:
        last = "" if row["last_rank"] is None else f" · rank {row['last_rank']} came last"
        yield "transfer", f"{duration(row['transfer'])} · peer wait {duration(row['peer_wait'])}{last}"

    size = [" ".join(filter(None, (units.size(row["payload"]), row["dtype"])))]
    size += [units.count(len(row["members"]), "tensor")] if row["members"] else []
    size += [f"packing {duration(row['packing'])}"] if row["packing"] else []
    yield "payload", " · ".join(size)

    peers = units.count(row["group_size"], "rank") if row["group_size"] else "size unknown"
    partners = row["peers"] or [row["peer"]] * (row["peer"] is not None)
    other = [f"with {units.ranks(partners)}"] if partners else []
    yield "group", " · ".join((row["axis"] or row["group"] or units.UNKNOWN, peers, *other))
    yield "purpose", f"{row['purpose']}. {row['evidence']}"
    if row["parameters"]:
        yield "parameters", ", ".join(row["parameters"])[:1000]
    if row["issued"] is not None:
        yield "issued", f"{duration(row['start'] - row['issued'])} before it began"
    if row["needed"] is not None:
        early = row["end"] - row["needed"]
        basis = "" if row["wait_recorded"] else " (inferred from timing)"
        yield "needed", f"{duration(abs(early))} {'before' if early > 0 else 'after'} it ended{basis}"
