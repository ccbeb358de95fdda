"""The work on one file. It is the same in this process, in a worker and on a cluster."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import msgspec
import polars as pl

from tracelens import timeline
from tracelens.ingest.reader import read_each
from tracelens.model.errors import TracelensError, describe_bug
from tracelens.model.events import RankEvents, Source
from tracelens.model.notes import Note
from tracelens.model.run import RankTimeline
from tracelens.pipeline import codec


class Job(msgspec.Struct, frozen=True):
    sources: tuple[Source, ...]  # one file, or some members of one archive
    comm_patterns: tuple[str, ...]


class Reduced(msgspec.Struct, frozen=True, tag=True):
    source: Source
    data: bytes  # see `codec`


class Failed(msgspec.Struct, frozen=True, tag=True):
    source: Source
    message: str  # names the file and the cause


Outcome = Reduced | Failed
Progress = Callable[[int], None]  # told how many more bytes were read; may raise to stop the work


def run_job(job: Job, progress: Progress) -> Iterator[Outcome]:
    for source, ranks in read_each(job.sources, progress):
        yield Failed(source, str(ranks)) if isinstance(ranks, TracelensError) else _reduce(source, ranks, job)


def _reduce(source: Source, ranks: list[RankEvents], job: Job) -> Outcome:
    timelines, failures = [], []
    while ranks:
        label = source.label if ranks[0].source.part is None else f"part {ranks[0].source.part} of {source.label}"
        try:
            # Popping frees each rank's events before the next file is read.
            timelines.append(timeline.build_rank(ranks.pop(0), job.comm_patterns))
        except TracelensError as error:
            failures.append(f"{label}: {str(error).removeprefix(f'{source.label}: ')}")
        except (Exception, pl.exceptions.PanicException) as error:  # one odd rank must not cost the user the others
            failures.append(f"{label}: could not be analysed, which is a bug in tracelens ({describe_bug(error)})")
    if not timelines:
        return Failed(source, failures[0])
    notes = [Note("unreadable", f"Left out {failure}.") for failure in failures]
    return Reduced(source, codec.pack(_with_notes(built, notes) for built in timelines))


def _with_notes(built: RankTimeline, notes: list[Note]) -> RankTimeline:
    return replace(built, info=msgspec.structs.replace(built.info, notes=(*built.info.notes, *notes)))
