"""SimpleFSDP under tracelens' own graph pass, which imposes the very schedule that is simulated."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import median

import msgspec

from tracelens.model.plan import Plan
from tracelens.model.schedule import GraphSchedule
from tracelens.model.units import MIB
from tracelens.schemes.adherence import adherence
from tracelens.schemes.inductor_options import inductor_snippet
from tracelens.schemes.lines import TORCHTITAN_BF16, TORCHTITAN_KEEPS
from tracelens.schemes.scheme import Adherence, applying, cap_bytes
from tracelens.schemes.simple_fsdp import LAST_MICRO_BATCH, SimpleFsdp
from tracelens.schemes.trials import Trials
from tracelens.whatif import Edit, Prediction, packing
from tracelens.whatif.costs import Costs
from tracelens.whatif.layout import Arrangement, Site
from tracelens.whatif.placement import IN_PLACE, ONE_BUCKET, Reach, Reaches, as_schedule, place
from tracelens.whatif.regions import Region
from tracelens.whatif.search import RegionSearch

GUESSED = (
    "the trace does not show which parameters each bucket holds, in the graph's order. "
    "Record with {}, which stores that"
)


class Compiled(SimpleFsdp):
    tunes = "schedule"

    def serves(self, edit: Edit) -> bool:
        """Inductor's options cannot set a depth or wrap by block, and they would undo an exact plan."""
        return bool(edit.search or edit.wrap or edit.prefetch or self.is_joint or self._runs_exact_plan)

    @property
    def _runs_exact_plan(self) -> bool:
        return bool(self.earlier_plan and self.earlier_plan.schedule)

    @cached_property
    def _members_known(self) -> bool:
        return bool(self.recorded) and all(region.members_known for region in self.recorded)

    @property
    def obstacle(self) -> str | None:
        if self.is_joint and self.analysis.stages:
            return "torchtitan runs no graph pass of tracelens under pipeline parallelism"
        recorder = "`tracelens.apply_torchtitan(config)` in your recipe" if self.is_joint else "`tracelens.capture`"
        return None if self._members_known else GUESSED.format(recorder)

    def is_exact(self, edit: Edit) -> bool:
        return not self.obstacle

    def why_no_plan(self, edit: Edit) -> str | None:
        """A plan without a schedule holds a bucket size and a depth, and only for Inductor."""
        return self.obstacle if edit.wrap or edit.search or (self.is_joint and edit.reschedules) else None

    def completed(self, edit: Edit) -> Edit:
        # Without its gathers the backward graph is another, which the earlier schedule does not fit.
        renew = edit.keep_parameters and self._runs_exact_plan and not edit.reschedules
        return replace(edit, search="members") if renew else edit

    def arrange(self, twins: Sequence[Site], edit: Edit, costs: Costs) -> Arrangement:
        return Arrangement(self._schedule(twins, edit, costs))

    def _schedule(self, twins: Sequence[Site], edit: Edit, costs: Costs) -> GraphSchedule:
        region, budget = twins[0].region, self.budget if edit.memory_budget is None else edit.memory_budget
        if edit.search == "members":
            return RegionSearch(twins, costs, budget).best()
        gathers, reductions = _buckets(region, edit, costs, budget)
        depth = edit.prefetch or (1 if edit.wrap and edit.reorder is not False and not edit.search else 0)
        if not depth and (self.reordered or edit.search if edit.reorder is None else edit.reorder):
            return RegionSearch(twins, costs, budget).with_buckets(gathers, reductions)
        reaches = Reaches(Reach(depth), Reach(depth), ONE_BUCKET if depth else IN_PLACE)
        loads = packing.loads(region, "gather", gathers), packing.loads(region, "reduction", reductions)
        return as_schedule(region, place(region, *loads, reaches))

    def best_edit(self, trials: Trials, portable: Edit | None) -> Edit | None:
        searched = trials.predictor.predict(Edit(search="members"), with_range=False)
        largest = max((bucket.payload for bucket in searched.buckets), default=0)
        merged = [b.payload / MIB for b in searched.buckets if len(b.members) > 1 and b.payload > largest / 32]
        cap = portable.bucket_mb if portable else float(f"{median(merged):.2g}") if merged else None
        # The search goes by an estimate, so the simulator holds its result against a uniform cap.
        edits = [
            Edit(search="members", bucket_mb=cap, reorder=True),
            Edit(search="places", bucket_mb=cap, reorder=True),
        ]
        return trials.simplest(edits)

    def caveats(self, edit: Edit) -> Sequence[str]:
        stages, loaded = self.analysis.stages, len(self.run.ranks) == self.run.world_size
        return applying(
            (edit.reschedules and self.obstacle, f"No plan can impose this schedule: {self.obstacle}."),
            (edit.reschedules and stages and not loaded, "The plan covers only the pipeline stages that are loaded."),
            (edit.reduce_last_only, LAST_MICRO_BATCH),
        )

    def plan(self, edit: Edit, prediction: Prediction | None) -> Plan:
        schedule = prediction.schedule if prediction and prediction.exact else None
        if not self.completed(edit).reschedules:
            schedule = self.earlier_plan.schedule if self.earlier_plan else None
            if self.is_joint and not schedule:  # torchtitan's own buckets stay
                return super().plan(edit, prediction)
        portable = self.with_recorded_settings(replace(edit, reorder=True) if edit.wrap or edit.search else edit)
        return msgspec.structs.replace(super().plan(portable, prediction), schedule=schedule)

    def lines(self, edit: Edit) -> list[str]:
        if not (edit.reschedules or edit.keep_parameters or edit.bf16_reduce):
            return []
        if not (self._runs_exact_plan or (edit.reschedules and not self.obstacle)):
            if self.is_joint:
                return [TORCHTITAN_KEEPS * edit.keep_parameters, TORCHTITAN_BF16 * edit.bf16_reduce]
            return [] if self.why_no_plan(edit) else [inductor_snippet(self.plan(edit, None))]
        call = 'model = torch.compile(model, options=tracelens.compile_options("plan.json"))'
        if self.is_joint:
            call = 'tracelens.apply_torchtitan(config, "plan.json")  # in your recipe, before it returns the config'
        return [f"import tracelens\n\n# First write the plan: {_how_to_write(edit)}\n{call}"]

    def follows(self, plan: Plan) -> Adherence | None:
        return adherence(plan.schedule, self.recorded) if plan.schedule and self.recorded else None


def _how_to_write(edit: Edit) -> str:
    if edit.search and edit == edit.schedule_only:
        return "add `--plan plan.json` to the command"
    if edit.search:
        return "add `--plan plan.json`, and to `recommend` also `--take` with this entry's number"
    return f"tracelens predict TRACES {edit.flags} --plan plan.json"


def _buckets(region: Region, edit: Edit, costs: Costs, budget: int) -> tuple[packing.Buckets, packing.Buckets]:
    if edit.wrap == "auto":
        return packing.auto_wrap(region, lambda slot, size: costs.time(slot.source, size, True), max(budget // 2, 1))
    pack = packing.by_block if edit.wrap else packing.as_recorded
    if edit.bucket_mb is not None:
        pack = partial(packing.up_to, cap=partial(cap_bytes, edit))
    return pack(region.slots["gather"]), pack(region.slots["reduction"])
