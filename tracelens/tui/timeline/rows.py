"""Which lane each line of the screen shows."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tracelens.tui.timeline.lanes import RankLanes

GAP = ""
_FULL = ("compute", "comm", "why")


@dataclass(frozen=True, slots=True)
class Row:
    rank: int
    key: str  # of its lane, or GAP
    label: str = ""
    leads: bool = False  # the first of its rank
    line: int = 0  # from the top of a lane that is several lines high
    height: int = 1


@dataclass(frozen=True)
class Density:
    keys: tuple[str, ...]
    height: int = 1  # of the compute and comm lanes
    gap: bool = False

    def lines(self, ranks: int) -> int:
        return ranks * (sum(1 if key == "why" else self.height for key in self.keys) + self.gap) - self.gap


DENSITIES = (
    *(Density(_FULL, height, gap) for height in (6, 5, 4, 3, 2, 1) for gap in (True, False)),
    Density(_FULL[:2], gap=True),
    Density(_FULL[:2]),
    Density(("device",)),
)


def arrange(
    ranks: Sequence[int],
    lanes: Callable[[int], RankLanes],
    room: int,
    unfolded: Collection[int],
    threaded: Collection[int],
) -> list[Row]:
    """The roomiest layout in which all ranks fit. Unfolding makes lanes lower, but never takes one away."""
    below = {rank: _unfolded(rank, lanes(rank), rank in threaded) for rank in unfolded}
    density = next((candidate for candidate in DENSITIES if candidate.lines(len(ranks)) <= room), DENSITIES[-1])
    while density.height > 1 and density.lines(len(ranks)) + sum(map(len, below.values())) > room:
        density = DENSITIES[DENSITIES.index(density) + 1]
    rows: list[Row] = []
    for rank in ranks:
        for place, key in enumerate(_FULL if rank in below else density.keys):
            height = 1 if key == "why" else density.height
            rows += (Row(rank, key, key, place == 0, line, height) for line in range(height))
        rows += below.get(rank, ())
        if density.gap and rank != ranks[-1]:
            rows.append(Row(rank, GAP))
    return rows


def _unfolded(rank: int, lanes: RankLanes, threaded: bool) -> list[Row]:
    word = "tid" if lanes.timeline.info.on_cpu else "stream"
    rows = [Row(rank, f"stream {stream}", f"{word} {stream}") for stream in lanes.streams]
    rows.append(Row(rank, "activity", "▸ CPU" if not threaded else "▾ reading…" if lanes.host is None else "▾ CPU"))
    for number, (thread, depths) in enumerate(lanes.threads if threaded else (), 1):
        rows += (Row(rank, f"thread {thread} {depth}", "" if depth else f"thread {number}") for depth in range(depths))
    return rows
