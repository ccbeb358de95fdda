"""Everything that tracelens has to say about one run. The app and the reports show this and compute nothing."""

from dataclasses import dataclass, replace
from functools import cached_property

import polars as pl

from tracelens.advice.budget import Budget, memory_budget
from tracelens.advice.communication import WORTH_CHANGING, is_worthwhile, recommend_communication, schedule_owned
from tracelens.advice.host import recommend_host
from tracelens.advice.late_ranks import recommend_late_ranks
from tracelens.advice.recommendation import Recommendation
from tracelens.advice.snippets import FSDP2, Layout, snippet
from tracelens.advice.verdict import Verdict, judge
from tracelens.analysis import Analysis
from tracelens.analysis.stragglers import NOTABLE, Straggler
from tracelens.model import plan as plans
from tracelens.model import units
from tracelens.model.terms import ROOT_MODULE, Cause, Flavour, IdleCause, Traffic
from tracelens.whatif import Edit, Inapplicable, Prediction, Predictor
from tracelens.whatif.schedule import WRAPPED
from tracelens.whatif.search import Search, search

Place = tuple[int, int, int]  # rank, start, end


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """Each part is worked out when it is first read. `recommendations` and `search` can take seconds."""

    analysis: Analysis
    memory_budget: int | None = None  # bytes by which the peak may grow; by default the measured headroom

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.analysis)

    @cached_property
    def budget(self) -> Budget:
        return memory_budget(self.analysis, self.memory_budget)

    @cached_property
    def stragglers(self) -> list[Straggler]:
        """Worst first, with costs from replay where the step replays."""
        found = self.analysis.stragglers
        if not found or self.predictor.unchanged.declined:
            return found
        costs = {key: self.predictor.cost_of_waiting(*key) for key in {(own.together, own.steps) for own in found}}
        costed = [
            own if (cost := costs[own.together, own.steps]) is None else replace(own, cost=cost, cost_is_replayed=True)
            for own in found
        ]
        floor = NOTABLE * self.analysis.times.span / len(costs) / 2
        return sorted((own for own in costed if own.cost >= floor), key=lambda own: -own.cost)

    @cached_property
    def verdict(self) -> Verdict:
        return judge(self.analysis, self.stragglers)

    @cached_property
    def search(self) -> Search:
        return search(self.predictor, self.budget.extra)

    @cached_property
    def recommendations(self) -> list[Recommendation]:
        """Best first. One that builds on the schedule comes after it, and one that does not fit comes last."""
        found = [*recommend_communication(self), *recommend_host(self), *recommend_late_ranks(self)]
        ceiling = max((own.gain for own in found if own.kind in ("schedule", "fewer_collectives")), default=0)
        return sorted(
            found,
            key=lambda own: (
                not own.fits,
                -min(own.gain, ceiling) if own.follows_schedule else -own.gain,
                own.follows_schedule,
                -own.gain,
            ),
        )

    @property
    def schedule(self) -> Prediction | None:
        """The recommended schedule, if one gains clearly."""
        return self.search.best if is_worthwhile(self.search.best) else None

    @property
    def tuned(self) -> bool:
        """Whether schedules were searched, and none is clearly better than the run's own."""
        run, search = self.analysis.run, self.search
        return len(run.ranks) == run.world_size and not (search.declined or self.schedule or search.over_budget)

    @property
    def schedule_note(self) -> str | None:
        """Why no schedule is recommended; None if one is."""
        if self.schedule or self.analysis.run.collectives.is_empty():
            return None
        if self.search.declined:
            return f"No schedule is predicted: {self.search.declined}."
        if missed := self.search.over_budget:
            return (
                f"{missed.edit.title} would gain {units.duration(missed.gain)}, but needs "
                f"{units.size(missed.extra_memory)} more memory, and the budget is {units.size(self.budget.extra)}."
            )
        owned, times = schedule_owned(self), self.analysis.times
        state = "not the problem" if owned < max(times.exposed_comm, times.idle) / 2 else "tuned"
        run = self.analysis.run
        tried = "prefetching" if run.flavour is Flavour.FSDP1 else "bucket size or reordering"
        found = f"no {tried} is sure to gain {WORTH_CHANGING:.0%}"
        if run.flavour is Flavour.FSDP1:
            return f"FSDP1's wrapping is not searched (try `predict --bucket-mb`), and {found}."
        if len(run.ranks) < run.world_size and state == "tuned":
            return f"On the loaded ranks {found}. Record all ranks to tell a slow link from a late rank."
        if run.on_cpu and run.flavour in WRAPPED:
            state = "fixed on CPU, where this wrapper blocks on every collective"
        return f"The schedule is {state}: {found}."

    @cached_property
    def forward_modules(self) -> list[str]:
        """The names of the wrapped modules, in the order in which they are gathered."""
        gathers = self.analysis.buckets.filter(kind="all_gather", phase="forward").drop_nulls("module")
        return [name for name in dict.fromkeys(gathers["module"]) if name != ROOT_MODULE]

    def plan(self, edit: Edit, prediction: Prediction | None = None) -> plans.Plan:
        run, wrapped = self.analysis.run, self.analysis.run.flavour in FSDP2
        groups: list[tuple[str, ...]] = []
        if wrapped and edit.bucket_mb:
            # FSDP2 labels a group with all of its modules' names.
            labels = self.predictor.scheduler().module_groups(edit)
            groups = [tuple(name for label in group for name in label.split(", ")) for group in dict.fromkeys(labels)]
            groups = [group for group in dict.fromkeys(groups) if len(set(group)) == len(group)]
        prefetch = edit.prefetch or (1 if wrapped and edit.reorder and not run.on_cpu else None)
        order = [group[0] for group in groups] or [label.split(", ")[0] for label in self.forward_modules]
        keeps_order = edit.reorder is None and edit.reschedules and self.predictor.scheduler().reordered
        return plans.Plan(
            flavour=run.flavour,
            on_cpu=run.on_cpu,
            bucket_mb=edit.bucket_mb,
            first_buckets_mb=edit.first_buckets_mb,
            # Under FSDP2 `reorder` alone sets explicit prefetching.
            reorder=bool(prefetch if wrapped else edit.reorder or edit.prefetch or keeps_order),
            prefetch=prefetch,
            module_groups=tuple(groups),
            prefetch_order=tuple(dict.fromkeys(order)) if wrapped and prefetch else (),
            reshard_after_forward=False if edit.keep_parameters else None,
            reduce_dtype="bfloat16" if edit.bf16_reduce else None,
            prediction=_stored(prediction) if prediction else None,
        )

    def snippet(self, edit: Edit) -> str:
        """The lines that make the edit happen; empty if no setting does."""
        sizes = {axis.traffic: axis.size or 1 for axis in reversed(self.analysis.axes)}
        gathered = self.analysis.buckets.filter(kind="all_gather", traffic=Traffic.FSDP.value)["dtype"].drop_nulls()
        layout = Layout(
            world_size=self.analysis.run.world_size,
            data_parallel=sizes.get(Traffic.FSDP, self.analysis.run.world_size) * sizes.get(Traffic.HSDP, 1),
            parameter_dtype=gathered[0] if len(gathered) else None,
        )
        try:
            return snippet(edit, self.plan(edit), layout)
        except Inapplicable:
            return ""

    def longest_stretch(self, *causes: Cause) -> Place | None:
        """The longest exposed stretch with one of these causes in the typical step."""
        return self._longest(self.analysis.stretches.filter(pl.col("cause").is_in(causes)))

    def longest_idle(self, *causes: IdleCause) -> Place | None:
        totals = self.analysis.step_idle_causes.filter(pl.col("cause").is_in(causes)).sort("time", "rank")
        if totals.is_empty():
            return None
        rank = totals["rank"][-1]
        stretches = self.analysis.idle_stretches(rank).filter(pl.col("cause").is_in(causes))
        return self._longest(stretches.with_columns(rank=pl.lit(rank)))

    def _longest(self, stretches: pl.DataFrame) -> Place | None:
        start, end = (
            self.analysis.run.first.steps.filter(step=self.analysis.typical.step).select("start", "end").sum().row(0)
        )
        inside = pl.col("start").is_between(start, end, "left")
        ordered = stretches.sort(inside, pl.col("end") - pl.col("start"), maintain_order=True)
        return ordered.select("rank", "start", "end").row(-1) if len(ordered) else None


def _stored(prediction: Prediction) -> plans.StoredPrediction | None:
    if prediction.ratio is None or prediction.ratio_range is None:
        return None
    return plans.StoredPrediction(
        ratio=prediction.ratio,
        ratio_range=prediction.ratio_range,
        measured_step_us=prediction.measured / 1000,
        predicted_step_us=prediction.ratio * prediction.measured / 1000,
        collectives_per_step=prediction.collectives or 0,
        baseline_collectives_per_step=prediction.baseline_collectives,
    )
