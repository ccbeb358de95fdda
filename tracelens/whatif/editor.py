"""The recorded steps with an edit made to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import msgspec

from tracelens.model import units
from tracelens.model.schedule import GraphSchedule
from tracelens.whatif.backends import HostEdit
from tracelens.whatif.costs import Costs, Outlook
from tracelens.whatif.edit import Edit, Inapplicable
from tracelens.whatif.impose import Interleavings, impose
from tracelens.whatif.layout import Arrangement, Layout, Scheduler, Site
from tracelens.whatif.recording import Recording
from tracelens.whatif.regions import Region
from tracelens.whatif.step_graph import StepGraph
from tracelens.whatif.traffic import with_fewer_bytes, with_other_links

LARGEST_PROFILER_SHARE = 0.3
PROFILED_COLLECTIVE = 250_000  # ns on a CPU, measured with no trainer by benchmarks/profiler_overhead.py


@dataclass(frozen=True)
class Edited:
    graphs: list[StepGraph]
    extra_memory: int  # on the rank that needs most


class Editor:
    """What edits have in common is worked out once."""

    def __init__(self, recording: Recording, scheduler_for: Callable[[Edit], Scheduler]) -> None:
        self._recording, self._scheduler_for = recording, scheduler_for
        self._trimmed: dict[tuple[int, Edit], list[tuple[StepGraph, int]]] = {}
        self._layouts: dict[tuple[StepGraph, Scheduler], Layout] = {}
        self._arrangements: dict[tuple[Edit, Scheduler, object], Arrangement] = {}
        self._memory: dict[tuple[Layout, Edit], int] = {}

    def edited(self, step: int, edit: Edit, outlook: Outlook, alone: bool = False) -> Edited:
        """`alone` gives the first rank only. Raises Inapplicable."""
        recording, scheduler = self._recording, self._scheduler_for(edit)
        if missing := set(edit.on_time) - set(recording.analysis.run.ranks):
            raise Inapplicable(f"{units.ranks(sorted(missing))} is not among the loaded ranks")
        if edit.on_time and len(recording.analysis.run.ranks) <= len(edit.on_time):
            raise Inapplicable("there is no other rank to compare with")
        costs, edit = recording.costs[outlook], scheduler.completed(edit)
        graphs, memory = [], []
        agreed: Interleavings = {}
        for recorded, (graph, extra) in zip(
            recording.graphs(step), self._trim(step, edit)[: 1 if alone else None], strict=False
        ):
            if edit.reschedules:
                layout = self._layout(graph, scheduler)
                arrangements = [self._arrangement(site, edit, scheduler) for site in layout.sites]
                if (key := (layout, edit.schedule_only)) not in self._memory:
                    self._memory[key] = layout.extra_memory(arrangements)
                graph, extra = impose(layout, arrangements, costs, agreed), extra + self._memory[key]
            graph, kept = with_other_links(graph, edit, costs)
            graphs.append(graph if edit.instant_host else _unprofiled(graph, recorded, costs))
            memory.append(extra + kept)
        return Edited(graphs, max(memory))

    def schedules(self, edit: Edit) -> list[list[tuple[Region, GraphSchedule]]]:
        """For each simulated rank, the regions of its typical step and what the edit does in each."""
        scheduler = self._scheduler_for(edit)
        edit = scheduler.completed(edit)
        graphs = self._trim(self._recording.analysis.typical.step, edit) if edit.reschedules else []
        named: dict[object, GraphSchedule] = {}

        def scheduled(site: Site) -> tuple[Region, GraphSchedule]:
            region, schedule = site.region, self._arrangement(site, edit, scheduler).schedule
            if (key := (id(schedule), region.signature, *map(tuple, region.names.values()))) not in named:
                named[key] = msgspec.structs.replace(region.listing, buckets=schedule.buckets, actions=schedule.actions)
            return region, named[key]

        return [list(map(scheduled, self._layout(graph, scheduler).sites)) for graph, _ in graphs]

    def _trim(self, step: int, edit: Edit) -> list[tuple[StepGraph, int]]:
        fields = ("keep_parameters", "reduce_last_only", "bf16_reduce", "without", "instant_host")
        if (key := (step, Edit(**{name: getattr(edit, name) for name in fields}))) not in self._trimmed:
            graphs = self._recording.graphs(step, HostEdit(edit.without, edit.instant_host))
            self._trimmed[key] = [with_fewer_bytes(graph, edit, self._recording.costs["expected"]) for graph in graphs]
        return self._trimmed[key]

    def _layout(self, graph: StepGraph, scheduler: Scheduler) -> Layout:
        if (graph, scheduler) not in self._layouts:
            costs = self._recording.costs["expected"]
            self._layouts[graph, scheduler] = Layout(graph, scheduler.regions(graph), scheduler.copies, costs)
        return self._layouts[graph, scheduler]

    def _arrangement(self, site: Site, edit: Edit, scheduler: Scheduler) -> Arrangement:
        # A search's result goes by the members alone, so what is added to it later leaves it as it is.
        settings = Edit(search="members", memory_budget=edit.memory_budget)
        if edit.search != "members":
            settings = replace(edit.schedule_only, bf16_reduce=edit.bf16_reduce)
        twin_key = scheduler.twin_key(site.region)
        if (key := (settings, scheduler, twin_key)) not in self._arrangements:
            twins = [
                twin for twin in self._typical_sites(edit, scheduler) if scheduler.twin_key(twin.region) == twin_key
            ]
            self._arrangements[key] = scheduler.arrange(twins or [site], edit, self._recording.costs["expected"])
        return self._arrangements[key]

    def _typical_sites(self, edit: Edit, scheduler: Scheduler) -> list[Site]:
        typical, weights = self._recording.analysis.typical, self._recording.weights
        steps = dict.fromkeys([typical.step, *(step for step in typical.main_kind.steps if step in weights)])
        graphs = [graph for step in steps for graph, _ in self._trim(step, edit)]
        return [
            site for graph in (graphs if edit.search else graphs[:1]) for site in self._layout(graph, scheduler).sites
        ]


def _unprofiled(graph: StepGraph, recorded: StepGraph, costs: Costs) -> StepGraph:
    """Without the time that recording its events took: ratios are for runs that are not profiled."""
    overhead = graph.host_events * costs.profiler_event
    busy = float(recorded.elapsed[-1]) if graph.inline else recorded.host_end - recorded.host_start
    if not overhead or busy <= 0:
        return graph
    scale = 1 - min(overhead / busy, LARGEST_PROFILER_SHARE)
    if graph.inline:
        transfers = [transfer.copy() for transfer in graph.transfers]
        for transfer in transfers:
            transfer.duration = max(transfer.duration - PROFILED_COLLECTIVE, transfer.duration / 2)
        return replace(graph, runs=graph.runs * scale, overlapped=graph.overlapped * scale, transfers=transfers)
    return graph.with_host_clock(lambda host: graph.host_start + (host - graph.host_start) * scale)
