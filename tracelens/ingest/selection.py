"""One run out of the traces that were found, and a rank for each. Nothing is dropped or guessed without a note."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import TypeVar

from tracelens.model.errors import TracelensError
from tracelens.model.events import Source
from tracelens.model.notes import Note
from tracelens.model.units import count

ITERATION = re.compile(r"(?:iteration|iter|step)[_-]?([0-9]+)")
_RANK = re.compile(r"(?:(?<![a-z])rank|^worker)[ _=-]?([0-9]{1,7})(?![0-9])", re.IGNORECASE)
_TENSORBOARD = re.compile(r"(.+)\.[0-9]{10,}\.pt\.trace\.json")
_RANK_FILE = re.compile(f"{_RANK.pattern}.*", re.IGNORECASE)
_GENERIC = re.compile(r"(profile_)?traces?|profil(ing|er|es?)|outputs?|(lightning_)?logs|version_[0-9]+")
_SUFFIXES = re.compile(r"(\.(pt|trace|json|gz|zst|xz|bz2|zip|tar|tgz))+$", re.IGNORECASE)
_MOST_LISTED = 6

K = TypeVar("K", bound=Hashable)


@dataclass(frozen=True)
class Candidate:
    source: Source
    rank: int | None
    world_size: int | None
    time: int | None  # of an early event
    size: int = 0  # bytes to read
    text_size: int = 0  # roughly, once expanded

    @property
    def path(self) -> PurePath:
        return PurePath(self.source.path, (self.source.member or "").lstrip("/"))


def narrow(traces: Sequence[Candidate], notes: list[Note]) -> list[Candidate]:
    """Drop the traces of other runs. One whose rank is unknown stays: its header may follow its events."""
    _refuse_several_runs(traces)
    return _one_for_each(_one_world(_one_iteration(traces, notes), notes), lambda trace: trace.rank, notes)


def number(traces: Sequence[Candidate], notes: list[Note]) -> dict[int, Source]:
    """Settle the ranks of traces that have been read in full: by metadata, else by name, else by order."""
    named = {
        trace.source: rank for trace in traces if trace.rank is None and (rank := _rank_in_name(trace)) is not None
    }
    traces = narrow([replace(trace, rank=named.get(trace.source, trace.rank)) for trace in traces], notes)
    ranks = {trace.rank: trace.source for trace in traces if trace.rank is not None}
    if guessed := [trace for trace in traces if trace.source in named]:
        notes.append(Note("rank_from_name", f"Took the rank from the file name for {_names(guessed)}.", level="info"))
    if unknown := [trace for trace in traces if trace.rank is None]:
        if ranks:
            message = f"Left out {_names(unknown)}: unlike the other traces, no rank is recorded or in the name."
            notes.append(Note("no_rank", message, "If it belongs to this run, put rankN in its name."))
        else:
            ranks = _by_order(unknown, notes)
    return dict(sorted(ranks.items()))


def label(sources: Iterable[Source], by_folder: bool) -> str:
    """A short name for a run: its folder or its one file, with the folders above it while the names are generic."""
    paths = [Candidate(source, None, None, None).path for source in sources]
    common = PurePath(os.path.commonpath([path.parent for path in paths] if by_folder else paths))
    names = [_SUFFIXES.sub("", part) or part for part in common.parts[bool(common.anchor) :]]
    first = len(names) - 1
    while first > 0 and any(generic.fullmatch(names[first]) for generic in (ITERATION, _RANK_FILE, _GENERIC)):
        first -= 1
    return "/".join(names[first:]) or "/"


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sort key that puts rank2 before rank10."""
    return [
        (len(piece.lstrip("0")), piece.lstrip("0")) if piece.isdigit() else (0, piece)
        for piece in re.split(r"(\d+)", text)
    ]


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _MOST_LISTED:,} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(every[:_MOST_LISTED]) + more


def _refuse_several_runs(traces: Sequence[Candidate]) -> None:
    """Folders may share one run between them, as when each node has its own, but no rank may be in two."""
    folders = _grouped(traces, _run_folder)
    ranks = [rank for group in folders.values() for rank in {trace.rank for trace in group} - {None}]
    worlds = {frozenset(trace.world_size for trace in group if trace.world_size) for group in folders.values()}
    if len(ranks) > len(set(ranks)) or len(worlds - {frozenset()}) > 1:
        raise _several_runs(list(folders))


def _several_runs(folders: list[PurePath]) -> TracelensError:
    common = os.path.commonpath(folders)
    names = listed(str(folder.relative_to(common)) for folder in folders)
    return TracelensError(f"{common}: holds traces of different runs, in {names}; give the path of one")


def _run_folder(trace: Candidate) -> PurePath:
    return PurePath(*(part for part in trace.path.parent.parts if not ITERATION.fullmatch(part)))


def _iteration(trace: Candidate) -> str | None:
    return next((part for part in reversed(trace.path.parent.parts) if ITERATION.fullmatch(part)), None)


def _one_iteration(traces: Sequence[Candidate], notes: list[Note]) -> Sequence[Candidate]:
    groups = {name or ".": group for name, group in _grouped(traces, _iteration).items()}
    if len(groups) < 2:
        return traces
    chosen = max(groups, key=lambda name: (len(groups[name]), natural_order(name)))
    message = f"Read {chosen}, the latest with the most ranks, and left out {listed(n for n in groups if n != chosen)}."
    notes.append(Note("other_iterations", message, "To read another, give its folder."))
    return groups[chosen]


def _one_world(traces: Sequence[Candidate], notes: list[Note]) -> Sequence[Candidate]:
    groups = _grouped([trace for trace in traces if trace.world_size], lambda trace: trace.world_size or 0)
    if len(groups) < 2:
        return traces
    chosen = max(groups, key=lambda size: (len({trace.rank for trace in groups[size]}), max(map(_age, groups[size]))))
    others = [trace for trace in traces if trace.world_size not in (None, chosen)]
    message = f"Read the run with a world size of {chosen}, and left out {_names(others)}, with another."
    notes.append(Note("other_world_size", message, "To read those, give their paths."))
    return [trace for trace in traces if trace.world_size in (None, chosen)]


def _one_for_each(
    traces: Sequence[Candidate], owner: Callable[[Candidate], Hashable], notes: list[Note]
) -> list[Candidate]:
    """Where a rank has several traces, keep those of the latest recording that every rank took part in."""
    groups = [group for key, group in _grouped(traces, owner).items() if key is not None]
    if all(len(group) == 1 for group in groups):
        return list(traces)
    anchor = min(max(map(_age, group)) for group in groups)[0]
    kept = {min(sorted(group, key=_age, reverse=True), key=lambda t: abs(_age(t)[0] - anchor)) for group in groups}
    others = [trace for trace in traces if owner(trace) is not None and trace not in kept]
    message = f"Some ranks have several traces. Read the latest that all ranks share, and left out {_names(others)}."
    notes.append(Note("duplicate_ranks", message, "To read those, give their paths."))
    return [trace for trace in traces if owner(trace) is None or trace in kept]


def _by_order(traces: Sequence[Candidate], notes: list[Note]) -> dict[int, Source]:
    if len(folders := _grouped(traces, _run_folder)) > 1:
        raise _several_runs(list(folders))
    traces = sorted(_one_for_each(traces, _process, notes), key=lambda trace: natural_order(trace.source.label))
    if len(traces) == 1:
        notes.append(Note("rank_from_order", "The trace records no rank; it is shown as rank 0.", level="info"))
    else:
        message = f"No rank is recorded in {count(len(traces), 'trace')}; numbered from 0 by name: {_names(traces)}."
        notes.append(Note("rank_from_order", message, "To set the ranks, put rankN in each file's name."))
    return {rank: trace.source for rank, trace in enumerate(traces)}


def _process(trace: Candidate) -> str | None:
    """The TensorBoard handler names each of a process's recordings after the process."""
    name = _TENSORBOARD.match(trace.path.name)
    return name[1] if name and trace.source.part is None else None


def _rank_in_name(trace: Candidate) -> int | None:
    if trace.source.part is not None:
        return None
    if ranks := _RANK.findall(trace.path.name):
        return int(ranks[-1])
    folder = _RANK.fullmatch(trace.path.parent.name)
    return int(folder[1]) if folder else None


def _age(trace: Candidate) -> tuple[int, list[tuple[int, str]]]:
    return trace.time or 0, natural_order(trace.source.label)


def _names(traces: Iterable[Candidate]) -> str:
    return listed(t.path.name if t.source.part is None else f"part {t.source.part} of {t.path.name}" for t in traces)


def _grouped(traces: Iterable[Candidate], key: Callable[[Candidate], K]) -> dict[K, list[Candidate]]:
    groups = defaultdict(list)
    for trace in traces:
        groups[key(trace)].append(trace)
    return groups
