"""The interface of a scheme, and what most schemes have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from tracelens.analysis import Analysis
from tracelens.model.errors import TracelensError
from tracelens.model.plan import Plan, as_plan
from tracelens.model.schedule import GraphSchedule
from tracelens.model.terms import Flavour
from tracelens.model.units import MIB
from tracelens.schemes.obstacles import why_nothing_moves
from tracelens.schemes.trials import Trials
from tracelens.whatif import Edit, Inapplicable, Prediction
from tracelens.whatif.costs import Costs
from tracelens.whatif.layout import Arrangement, Site
from tracelens.whatif.overheads import Copies
from tracelens.whatif.recording import Recording
from tracelens.whatif.regions import Region
from tracelens.whatif.step_graph import StepGraph, Transfer

ROUND_CAPS = [mantissa * 2.0**power for power in range(-4, 14) for mantissa in (1, 1.5)]  # MiB
MOST_CAPS = 12
# Of the step: a new schedule also fuses and allocates differently, and its threads compete for cores.
SCHEDULE_DOUBT = 0.04


@dataclass(frozen=True)
class Adherence:
    """How far a trace follows a plan's schedule."""

    graphs: int  # calls of compiled graphs in the typical step of the simulated ranks
    with_planned_buckets: int
    in_planned_order: int
    difference: str | None  # the first, in words
    ran: tuple[GraphSchedule, ...]  # what those calls really ran, each different one once


class Scheme(ABC):
    """It is a `whatif.layout.Scheduler`, whose methods are described there."""

    flavours: ClassVar[tuple[Flavour, ...]]
    tunes: ClassVar[str] = "bucket size or reordering"  # what its search tries
    reduces_on_request: ClassVar[bool] = True  # it can hold its reductions back until the last micro-batch
    unsearched: ClassVar[str | None] = None  # what its search leaves out, so that a run of it is never called tuned
    overlaps_by_itself: ClassVar[bool] = True
    hand_written: ClassVar[bool] = False  # no setting changes it, and no plan can

    def __init__(self, recording: Recording, budget: int) -> None:
        self.recording, self.analysis, self.run, self.budget = (
            recording,
            recording.analysis,
            recording.analysis.run,
            budget,
        )
        self._regions: dict[StepGraph, list[Region]] = {}

    @classmethod
    def fits(cls, analysis: Analysis) -> bool:
        return analysis.run.flavour in cls.flavours

    def serves(self, edit: Edit) -> bool:
        """Whether it is the one to carry out this edit, given that no earlier scheme is."""
        return True

    # What the simulator asks

    @property
    def copies(self) -> Copies:
        return Copies()

    @property
    def doubt(self) -> float:
        return SCHEDULE_DOUBT

    def regions(self, graph: StepGraph) -> list[Region]:
        if graph not in self._regions:
            movable = [transfer for transfer in graph.transfers if transfer.operation]
            regions = self.read_regions(graph, movable) if movable else []
            if not (regions := [region for region in regions if len(region.places) > 2]):
                raise Inapplicable(why_nothing_moves(self.analysis))
            self._regions[graph] = regions
        return self._regions[graph]

    @abstractmethod
    def read_regions(self, graph: StepGraph, movable: list[Transfer]) -> list[Region]: ...

    def twin_key(self, region: Region) -> object:
        """Hooks and hand-written calls are not bound to a graph, so each region stands alone."""
        return region.signature, tuple((t.phase, t.micro_batch) for same in region.sources.values() for t in same[:1])

    @abstractmethod
    def arrange(self, twins: Sequence[Site], edit: Edit, costs: Costs) -> Arrangement: ...

    def completed(self, edit: Edit) -> Edit:
        return edit

    def imitation(self, edit: Edit) -> Edit | None:
        return None

    def is_exact(self, edit: Edit) -> bool:
        return False

    def caveats(self, edit: Edit) -> Sequence[str]:
        return ()

    # What the advice asks

    @property
    def obstacle(self) -> str | None:
        """Why a schedule that it finds could not be applied, and what would lift that."""
        return None

    def why_no_plan(self, edit: Edit) -> str | None:
        return None

    @property
    def is_fixed(self) -> bool:
        """Whether its collectives block, whatever is set."""
        return False

    def bucket_caps(self) -> list[float]:
        """Round sizes in MiB, from about one matrix a bucket to one bucket a region."""
        lists = [[slot.size for slot in slots] for region in self.recorded for slots in region.slots.values() if slots]
        if not lists:
            return []
        sizes, total = sorted(size for sizes in lists for size in sizes), max(map(sum, lists))
        lowest = max(sizes[len(sizes) // 2], total / 512)
        caps = [cap for cap in ROUND_CAPS if lowest <= cap * MIB <= 1.5 * total] or [ROUND_CAPS[0]]
        return caps if len(caps) <= MOST_CAPS else caps[::-2][::-1]

    @abstractmethod
    def best_edit(self, trials: Trials, portable: Edit | None) -> Edit | None:
        """Its best schedule within the budget. `portable` is that of the next scheme for this flavour."""

    def plan(self, edit: Edit, prediction: Prediction | None) -> Plan:
        """Without the prediction's figures. What the run's earlier plan set, and the edit does not, is repeated."""
        earlier = self.earlier_plan or Plan(flavour=self.run.flavour, on_cpu=self.run.on_cpu)
        return Plan(
            flavour=self.run.flavour,
            on_cpu=self.run.on_cpu,
            bucket_mb=edit.bucket_mb,
            first_buckets_mb=edit.first_buckets_mb,
            reorder=bool(edit.reorder or edit.prefetch),
            prefetch=edit.prefetch,
            reshard_after_forward=False if edit.keep_parameters else earlier.reshard_after_forward,
            reduce_dtype="bfloat16" if edit.bf16_reduce else earlier.reduce_dtype,
        )

    @abstractmethod
    def lines(self, edit: Edit) -> list[str]:
        """Paragraphs of Python that make the edit happen. Names from a trace appear only as string literals."""

    @property
    def own_group_lines(self) -> str | None:
        """What gives reductions a process group of their own."""
        return None

    @property
    def low_contention_lines(self) -> str | None:
        """What makes collectives leave the SMs alone."""
        return None

    @property
    def compile_lines(self) -> str:
        """What compiles a model that runs eagerly."""
        return "model = torch.compile(model)"

    def follows(self, plan: Plan) -> Adherence | None:
        return None

    # For the schemes themselves

    @cached_property
    def recorded(self) -> list[Region]:
        """Of the simulated ranks' typical step. Empty where nothing can be rescheduled."""
        try:
            return [region for graph in self.recording.graphs() for region in self.regions(graph)]
        except Inapplicable:
            return []

    @cached_property
    def earlier_plan(self) -> Plan | None:
        """The one that a captured run ran under."""
        fields = self.run.first.info.header.captured.get("plan")
        try:
            return as_plan(fields) if isinstance(fields, dict) else None
        except TracelensError:
            return None


def grouped(transfers: Iterable[Transfer], *fields: str) -> list[list[Transfer]]:
    groups: dict[object, list[Transfer]] = {}
    for transfer in transfers:
        groups.setdefault(tuple(getattr(transfer, field) for field in fields), []).append(transfer)
    return list(groups.values())


def applying(*caveats: tuple[object, str]) -> list[str]:
    return [text for applies, text in caveats if applies]


def cap_bytes(edit: Edit, number: int) -> float:
    """Of a region's bucket with this number."""
    return MIB * (edit.first_buckets_mb[number] if number < len(edit.first_buckets_mb) else edit.bucket_mb or 0)


def refuse_compiled_settings(edit: Edit) -> None:
    if edit.wrap or edit.search:
        raise Inapplicable("--wrap and --exact need the compiled collectives of SimpleFSDP. Give a bucket size instead")
