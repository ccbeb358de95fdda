"""Recommendations that change what is sent, and when."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import polars as pl

from tracelens.advice import wording
from tracelens.advice.recommendation import Recommendation, RecommendationKind
from tracelens.advice.snippets import FSDP2
from tracelens.advice.verdict import host_share
from tracelens.analysis.buckets import Flag
from tracelens.model.terms import Cause, Flavour, Traffic
from tracelens.model.units import count, duration, percent, size
from tracelens.whatif import Edit, Prediction

if TYPE_CHECKING:
    from tracelens.advice.diagnosis import Diagnosis

WORTH_CHANGING = 0.04  # of the step
NOT_THE_SCHEDULE = (Cause.LATE_PEER, Cause.LATE_LAUNCH)
# What to paste for SimpleFSDP, and for FSDP2.
SHARED_HARDWARE = {
    "queueing": ("# torchtitan: --compile.enable_fsdp_ag_rs_overlap", "model.set_separate_reduce_scatter_group()"),
    "contention": (
        "model = torch.compile(model, options={\n"
        '    "aten_distributed_optimizations.enable_low_contention_collectives": True,\n'
        "})",
        "model.set_symm_mem_for_comm()",
    ),
}


def schedule_owned(diagnosis: "Diagnosis") -> float:
    """The exposed time that a late peer or a late host does not own."""
    return sum(time for cause, time in diagnosis.analysis.causes.items() if cause not in NOT_THE_SCHEDULE)


def is_worthwhile(prediction: Prediction | None) -> bool:
    return bool(
        prediction and prediction.gain >= WORTH_CHANGING * prediction.measured and prediction.gain_range[0] >= 0
    )


def recommend_communication(diagnosis: "Diagnosis") -> Iterator[Recommendation]:
    if schedule := diagnosis.schedule:
        yield _schedule(diagnosis, schedule)
    elif diagnosis.search.declined:
        yield from _unsimulated(diagnosis)
    if diagnosis.analysis.run.flavour is not Flavour.OTHER and schedule_owned(diagnosis) > 0:
        yield from _fewer_bytes(diagnosis, schedule)
    if not diagnosis.analysis.run.on_cpu:
        yield from _shared_hardware(diagnosis)


def _from_prediction(
    diagnosis: "Diagnosis", kind: RecommendationKind, prediction: Prediction, evidence: list[str]
) -> Recommendation:
    extra = prediction.extra_memory or 0
    return Recommendation(
        kind=kind,
        title=prediction.edit.title,
        gain=prediction.gain,
        gain_range=prediction.gain_range,
        basis="predicted",
        evidence=tuple(evidence),
        snippet=diagnosis.snippet(prediction.edit),
        caveats=prediction.caveats,
        extra_memory=extra,
        predicted_peak=diagnosis.budget.peak_with(extra),
        fits=extra <= diagnosis.budget.extra,
        prediction=prediction,
        place=diagnosis.longest_stretch(*(cause for cause in Cause if cause not in NOT_THE_SCHEDULE)),
    )


def _schedule(diagnosis: "Diagnosis", best: Prediction) -> Recommendation:
    analysis, search = diagnosis.analysis, diagnosis.search
    causes = [(cause, time) for cause, time in analysis.causes.items() if cause not in NOT_THE_SCHEDULE]
    evidence = [f"{duration(time)} a step is {wording.CAUSES[cause]}." for cause, time in causes[:1]]
    flags = analysis.buckets["flags"].explode()
    for flag in (Flag.TOO_SMALL, Flag.TOO_LARGE):
        if flagged := int((flags == flag.value).sum()):
            evidence.append(f"{count(flagged, 'bucket')} of {len(analysis.buckets):,}: {wording.FLAGS[flag]}.")
    evidence.append(
        f"Step {duration(best.measured)} → {duration(best.predicted)}, "
        f"{best.baseline_collectives:,} → {best.collectives or 0:,} collectives."
    )
    if search.auto_wrap:
        evidence.append(f"SimpleFSDP's greedy auto-wrapping would reach {duration(search.auto_wrap.predicted)}.")
    if search.lower_bound and search.lower_bound < (best.predicted or 0):
        evidence.append(f"No schedule can beat {duration(search.lower_bound)}.")
    if missed := search.over_budget:
        evidence.append(
            f"With {size(missed.extra_memory)} to spare, another schedule would reach {duration(missed.predicted)}."
        )
    found = _from_prediction(diagnosis, "schedule", best, evidence)
    # In a host-bound step the gain of larger buckets is launch time, which is the host's and not the schedule's.
    if not analysis.run.on_cpu and host_share(analysis) > 0.1 and best.gain > 1.5 * schedule_owned(diagnosis):
        why = "The gain is the host time of each call, and goes once the host is no longer the limit."
        title = f"Issue fewer collectives: {found.title[0].lower()}{found.title[1:]}"
        return replace(found, kind="fewer_collectives", title=title, evidence=(why, *evidence[1:]))
    return found


def _fewer_bytes(diagnosis: "Diagnosis", schedule: Prediction | None) -> Iterator[Recommendation]:
    run, base = diagnosis.analysis.run, schedule.edit if schedule else Edit()
    options: list[tuple[RecommendationKind, Edit, Edit, str]] = [
        (
            "keep_parameters",
            Edit(keep_parameters=True),
            replace(base, keep_parameters=True),
            "Backward gathers again what forward had already gathered.",
        ),
        (
            "reduce_dtype",
            Edit(bf16_reduce=True),
            replace(base, bf16_reduce=True),
            "Gradients are reduced in fp32; bf16 halves their bytes.",
        ),
    ]
    if run.flavour is not Flavour.SIMPLE_FSDP:  # its reductions are part of the backward graph
        why = "Gradients are reduced in every micro-batch, and only their sum is used."
        options.append(("accumulation", Edit(reduce_last_only=True), replace(base, reduce_last_only=True), why))
    sharded = next((axis for axis in diagnosis.analysis.axes if axis.traffic is Traffic.FSDP), None)
    node = diagnosis.analysis.topology.ranks_per_node or 0
    if sharded and (sharded.size or 0) > node > 1 and sharded.stride == 1 and not run.on_cpu:
        why = f"Parameters are gathered over {sharded.size} ranks, so across nodes of {node}."
        options.append(("hsdp", Edit(shard_size=node), replace(base, shard_size=node), why))
    already = schedule.gain if schedule else 0.0
    for kind, alone, combined, why in options:
        rough = diagnosis.predictor.predict(combined, with_range=False)
        if min(rough.gain - already, 1.5 * schedule_owned(diagnosis)) < WORTH_CHANGING * rough.measured:
            continue
        prediction = diagnosis.predictor.predict(combined)
        gain, (low, high) = prediction.gain - already, prediction.gain_range
        found = _from_prediction(diagnosis, kind, prediction, [why, f"Step → {duration(prediction.predicted)}."])
        if (found.predicted_peak or found.extra_memory or 0) > (run.first.info.capacity_bytes or 2**62):
            continue
        yield replace(
            found,
            title=f"Then {alone.title[0].lower()}{alone.title[1:]}" if schedule else alone.title,
            gain=gain,
            gain_range=(gain * max(low, 0) / prediction.gain, gain * high / prediction.gain),
            follows_schedule=schedule is not None,
        )


def _bounded(
    diagnosis: "Diagnosis", kind: RecommendationKind, title: str, gain: float, evidence: list[str], snippet: str = ""
) -> Iterator[Recommendation]:
    if gain >= WORTH_CHANGING * diagnosis.analysis.times.span > 0:
        yield Recommendation.up_to(
            gain,
            kind=kind,
            title=title,
            evidence=tuple(evidence),
            snippet=snippet,
            place=diagnosis.longest_stretch(Cause.QUEUED if kind == "queueing" else Cause.NO_OVERLAP),
        )


def _unsimulated(diagnosis: "Diagnosis") -> Iterator[Recommendation]:
    analysis = diagnosis.analysis
    waited = analysis.causes.get(Cause.NO_OVERLAP, 0)
    calls = diagnosis.predictor.unchanged.baseline_collectives
    evidence = [
        f"{duration(waited)} a step is {wording.CAUSES[Cause.NO_OVERLAP]}, out of {count(calls, 'collective')}.",
        f"This is not simulated: {diagnosis.search.declined}.",
    ]
    snippet = (
        "work = dist.all_reduce(bucket, async_op=True)  # one call for many tensors, as early as they are ready\n"
        "...  # compute that does not need the result\n"
        "work.wait()"
    )
    title = "Merge collectives and wait for them later" if calls > 50 else "Wait for collectives later"
    if analysis.run.flavour is Flavour.SIMPLE_FSDP:
        title, snippet = "Let Inductor reorder the collectives", diagnosis.snippet(Edit(reorder=True))
    elif analysis.run.flavour is not Flavour.OTHER:
        return  # the wrapper issues them, and overlaps what it can
    elif burst := analysis.trailing_reductions:
        evidence.insert(1, f"{count(burst, 'reduction')} are issued only after the whole backward pass.")
    gain = min(waited, analysis.times.compute)
    yield from _bounded(diagnosis, "overlap", title, gain, evidence, snippet)


def _shared_hardware(diagnosis: "Diagnosis") -> Iterator[Recommendation]:
    analysis = diagnosis.analysis
    run, times = analysis.run, analysis.times
    hidden = times.comm - times.exposed_comm
    own = run.first.collectives.filter(pl.col("stream") != run.first.info.main_stream)
    queued_early = (own["start"] - own["issued"] > 1_000_000).sum() > len(own) / 2
    captured = run.first.info.header.captured.get("environment")
    connections = captured.get("CUDA_DEVICE_MAX_CONNECTIONS") if isinstance(captured, dict) else None
    should_overlap = run.flavour in (*FSDP2, Flavour.FSDP1, Flavour.DDP)
    explained = not diagnosis.predictor.unchanged.declined
    if (
        should_overlap
        and explained
        and queued_early
        and hidden < 0.02 * times.comm
        and (not captured or connections == "1")
    ):
        evidence = ["Collectives were queued early on their own streams, yet ran in turn with the compute."]
        snippet = "# Before CUDA starts. Launch scripts often set it to 1.\n" + (
            'os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"'
        )
        unavoidable = sum(analysis.causes.get(cause, 0) for cause in (Cause.FIRST_GATHER, Cause.LAST_REDUCE))
        gain = min(schedule_owned(diagnosis) - unavoidable, times.compute)
        yield from _bounded(diagnosis, "overlap", "Check CUDA_DEVICE_MAX_CONNECTIONS", gain, evidence, snippet)
    if run.flavour in (*FSDP2, Flavour.SIMPLE_FSDP):
        fsdp2, queued = run.flavour in FSDP2, analysis.causes.get(Cause.QUEUED, 0)
        evidence = [
            f"{duration(queued)} a step is {wording.CAUSES[Cause.QUEUED]}.",
            "Two groups still share the network, so this helps only where one collective cannot fill it.",
        ]
        snippet = SHARED_HARDWARE["queueing"][fsdp2]
        if not diagnosis.schedule and not diagnosis.stragglers and analysis.transfer < 0.7 * times.compute:
            yield from _bounded(
                diagnosis, "queueing", "Give reductions their own process group", queued, evidence, snippet
            )
        if analysis.slowdown and analysis.slowdown.ratio > 1:
            slower = analysis.slowdown.ratio
            evidence = [f"The same kernels run {percent(slower - 1)} slower beside communication."]
            snippet = SHARED_HARDWARE["contention"][fsdp2]
            gain = hidden * (1 - 1 / slower)
            yield from _bounded(
                diagnosis, "contention", "Use collectives that leave the SMs alone", gain, evidence, snippet
            )
