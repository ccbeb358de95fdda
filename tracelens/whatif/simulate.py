"""Running the ranks' step graphs against each other. All waiting comes out of this."""

from collections import deque
from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from tracelens.model.intervals import Intervals
from tracelens.model.terms import POINT_TO_POINT
from tracelens.whatif.contention import SharedLinks, contended_links
from tracelens.whatif.edit import Inapplicable
from tracelens.whatif.step_graph import Floats, Point, StepGraph, Task

ISSUE, WAIT, SYNC, HOLD, END = range(5)
NEVER = -np.inf


class Slowdown(NamedTuple):
    """How much longer compute takes beside communication: in the simulated step, and in the recorded one."""

    now: float
    recorded: float


NO_SLOWDOWN = Slowdown(1.0, 1.0)


@dataclass(slots=True, eq=False)
class _Meeting:
    """The parts that start together: one for each rank of a collective, or a lone kernel."""

    parts: list["_Part"]
    awaits: int = 0  # issues, and ends of the tasks ahead of it
    missing: int = 0  # those that are still to come


@dataclass(slots=True, eq=False)
class _Part:
    task: Task
    meeting: _Meeting
    start: float = NEVER
    excused: bool = False
    shared_link: object = None
    handed_over: float | None = None  # a worker thread's peers wait for this, and not for the channel to be free
    end: float | None = None
    sleeper: "_Rank | None" = None
    followers: list["_Part"] = field(default_factory=list)


@dataclass(frozen=True)
class RankOutcome:
    rank: int
    start: float
    step: float
    compute: Intervals
    comm: Intervals


class _Rank:
    def __init__(self, graph: StepGraph) -> None:
        self.graph, self.tasks = graph, [*graph.transfers, *graph.side_work]
        marks: list[tuple[Point, int, Any]] = []
        for index, task in enumerate(self.tasks):
            marks.append((task.issue, ISSUE, index))
            if task.wait:
                marks.append((task.wait, WAIT, index))
        marks += [(sync.point, SYNC, sync) for sync in graph.syncs]
        marks += [(point, HOLD, end) for point, end in graph.holds]
        marks.sort(key=itemgetter(0))
        self.marks: list[tuple[Point, int, Any]] = [*marks, (Point(len(graph.runs), np.inf), END, None)]
        self.contended = contended_links(graph.transfers)

        # The kernels before each mark act as one: they end at max(stream + work, host + latest).
        self.cuts = np.array([0, *(point.position for point, _, _ in self.marks)])
        elapsed = graph.elapsed
        self.work = np.diff(elapsed[self.cuts])
        slack = np.append(graph.launched + graph.runs - elapsed[1:], NEVER)
        latest = np.maximum.reduceat(slack, self.cuts)[:-1] + elapsed[self.cuts[1:]]
        self.latest = np.where(np.diff(self.cuts) > 0, latest, NEVER)
        self.parts: list[_Part] = []
        self.by_key: dict[object, _Part] = {}
        self.ends: list[float] = []
        self.charged: list[tuple[float, float]] = []
        self.step = 0.0

    def connect(self, meetings: dict[object, _Meeting], excused: bool) -> None:
        """Make this rank's parts, and the edges between them."""
        graph = self.graph
        for task in self.tasks:
            meeting = meetings.get(task.key) or meetings.setdefault(task.key, _Meeting([]))
            self.parts.append(part := _Part(task, meeting))
            if task.link in self.contended and task.demand:
                part.shared_link = graph.rank, task.link
            meeting.parts.append(part)
            meeting.awaits += 1
        for part, transfer in zip(self.parts, graph.transfers if excused else (), strict=False):
            part.excused = transfer.kind not in POINT_TO_POINT
        self.by_key = {part.task.key: part for part in self.parts}
        last: dict[object, _Part] = {}
        for _, action, index in self.marks:
            if action == ISSUE:
                part = self.parts[index]
                task = part.task
                for ahead in (last.get(task.channel), *map(self.by_key.get, task.needs)):
                    if ahead:
                        ahead.followers.append(part)
                        part.meeting.awaits += 1
                if task.channel is not None:
                    last[task.channel] = part

    def reset(self) -> None:
        busy_until = self.graph.busy_until
        for part in self.parts:
            part.start, part.meeting.missing = busy_until.get(part.task.channel, NEVER), part.meeting.awaits
            part.handed_over = part.end = part.sleeper = None

    def run(self, stretch: Floats | float, tasks: "_Tasks") -> Generator[None]:
        graph, parts = self.graph, self.parts
        stream = done = graph.start
        lag = NEVER if graph.inline else 0.0  # how long syncs have held the host
        self.ends, self.charged = [], []
        steps = zip(self.marks, (self.work + stretch).tolist(), self.latest.tolist(), strict=True)
        for (point, action, subject), work, latest in steps:
            if work or latest > NEVER:
                stream = done = max(stream + work, latest + lag)
            self.ends.append(stream)
            if action == ISSUE:
                part = parts[subject]
                task = part.task
                if cost := task.issue_cost:
                    self.charged.append((stream, stream + cost))
                    stream += cost
                part.start = max(part.start, max(stream + task.start_delay, task.launched + lag) + task.lead_in)
                part.handed_over = stream if graph.inline else None
                tasks.arrive(part.meeting)
            elif action == WAIT:
                part = parts[subject]
                stream = max(stream, (yield from self._end_of(part)) if part.end is None else part.end)
                if cost := part.task.wait_cost:
                    self.charged.append((stream, stream + cost))
                    stream += cost
                if part.task.blocks_stream or graph.inline:
                    done = stream
            elif action == SYNC:
                reached = stream
                for key in subject.keys:
                    if key in self.by_key and self.by_key[key].task.issue <= point:
                        reached = max(reached, (yield from self._end_of(self.by_key[key])))
                lag, done = max(lag, reached - subject.reached), max(done, reached)
            elif action == HOLD:
                stream = max(stream, subject)
        # A host that began the step ahead cannot keep that lead step after step, so its time is a floor.
        host_time = 0.0 if graph.inline else graph.host_end - graph.host_start
        self.step = max(max(done, graph.host_end + lag) - graph.start, min(host_time, graph.measured))

    def _end_of(self, part: _Part) -> Generator[None, None, float]:
        while part.end is None:
            part.sleeper = self
            yield
        return part.end

    def comm(self) -> Intervals:
        parts = self.parts[: len(self.graph.transfers)]
        return Intervals.union([part.start for part in parts], [part.end or 0 for part in parts])

    def stretch(self, slowdown: Slowdown) -> Floats:
        """Time that each run of kernels gains or loses because more or less of it is beside communication now."""
        ends = np.array(self.ends)
        beside = self.comm().within(ends - self.work, ends)
        measured = np.diff(np.concatenate(([0.0], np.cumsum(self.graph.overlapped)))[self.cuts])
        return np.asarray((1 - 1 / slowdown.now) * beside - (1 - 1 / slowdown.recorded) * measured)

    def outcome(self, stretch: Floats | float) -> RankOutcome:
        ends = np.array(self.ends)
        beside = [(part.start, part.end or 0) for part in self.parts[len(self.graph.transfers) :]]
        more = np.array(self.charged + beside).reshape(-1, 2)
        compute = Intervals.union(np.r_[ends - self.work - stretch, more[:, 0]], np.r_[ends, more[:, 1]])
        return RankOutcome(self.graph.rank, self.graph.start, self.step, compute, self.comm())


class _Tasks:
    """Starts each task once all that it needs is there, and wakes the ranks that wait for it."""

    def __init__(self, ranks: list[_Rank]) -> None:
        self.woken = deque(ranks)
        self._links: SharedLinks[_Part] = SharedLinks()

    def arrive(self, *meetings: _Meeting) -> None:
        stack = list(meetings)
        while stack:
            meeting = stack.pop()
            meeting.missing -= 1
            if meeting.missing:
                continue
            last = max([part.handed_over or part.start for part in meeting.parts if not part.excused], default=NEVER)
            for part in meeting.parts:
                task = part.task
                begins = max(last, part.start) if task.needs_peers else part.start
                if part.shared_link:
                    self._links.start(part.shared_link, begins, task.duration, task.demand, part)
                else:
                    stack += self._finish(part, begins + task.duration)

    def _finish(self, part: _Part, end: float) -> list[_Meeting]:
        part.end = end
        if part.sleeper:
            self.woken.append(part.sleeper)
        for follower in part.followers:
            follower.start = max(follower.start, end + follower.task.start_delay)
        return [follower.meeting for follower in part.followers]

    def finish_next_shared(self) -> bool:
        """Only while every rank is blocked, since until then an earlier transfer may still join a link."""
        if ended := self._links.next_end():
            self.arrive(*self._finish(ended[1], ended[0]))
        return ended is not None


class Simulation:
    """Nobody waits for `excused` ranks."""

    def __init__(
        self, graphs: list[StepGraph], slowdown: Slowdown = NO_SLOWDOWN, excused: Collection[int] = ()
    ) -> None:
        self._ranks = [_Rank(graph) for graph in graphs]
        self._excused = excused
        self._stretch: list[Floats | float] = [0.0] * len(graphs)
        meetings: dict[object, _Meeting] = {}
        for rank in self._ranks:
            rank.connect(meetings, rank.graph.rank in excused)
        self._run()
        if slowdown != NO_SLOWDOWN:
            self._stretch = [rank.stretch(slowdown) for rank in self._ranks]
            self._run()

    def _run(self) -> None:
        for rank in self._ranks:
            rank.reset()
        tasks = _Tasks(self._ranks)
        running = {rank: rank.run(stretch, tasks) for rank, stretch in zip(self._ranks, self._stretch, strict=True)}
        while tasks.woken or tasks.finish_next_shared():
            while tasks.woken:
                rank = tasks.woken.popleft()
                if next(running[rank], True):
                    del running[rank]
        if running:
            raise Inapplicable("the ranks wait for each other in an order that cannot be replayed")

    @property
    def step(self) -> float:
        """The mean step time of the ranks that are not excused."""
        return self.mean_step([rank.graph.rank for rank in self._ranks if rank.graph.rank not in self._excused])

    def mean_step(self, ranks: Collection[int]) -> float:
        return fmean(rank.step for rank in self._ranks if rank.graph.rank in ranks or not ranks)

    def outcome(self, index: int = 0) -> RankOutcome:
        return self._ranks[index].outcome(self._stretch[index])
