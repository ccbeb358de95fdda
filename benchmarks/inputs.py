"""Large inputs for the benchmarks, made by repeating a run in time."""

import gzip
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import orjson

_EVENT_START = re.compile(rb'(?<=\})\s*,(?=\s*\{\s*"(?:ph|name)")')
_ONCE = re.compile(rb'"ph": ?"M"|"cat": ?"Trace"|"s": ?"g"')
_SHIFTED = re.compile(rb'("ts": ?|"(?:External id|correlation|id|Seq|Sequence number)": ?|"ProfilerStep#)([1-9]\d*)')
_LAST_EVENT = re.compile(rb"\}(?=\s*\]\s*(?:,\s*\"\w+\"|\}\s*\Z))")


class Trace:
    """One rank's text, kept as the profiler laid it out, with blanks for its times and ids."""

    def __init__(self, path: Path) -> None:
        data = path.read_bytes()
        text = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        start = text.index(b"[", text.index(b'"traceEvents"')) + 1
        end = next(_LAST_EVENT.finditer(text, start)).end()
        events = _EVENT_START.split(text[start:end])
        body = b",".join(event for event in events if not _ONCE.search(event))
        self.head = text[:start]
        self.tail = b"".join(b"," + event for event in events if _ONCE.search(event)) + text[end:]
        self.size = len(body)
        self.template = _SHIFTED.sub(rb"\1%d", body.replace(b"%", b"%%"))
        blanks = _SHIFTED.findall(body)
        self.keys = np.array([key.strip(b'": ') for key, _ in blanks])
        self.values = np.array([int(value) for _, value in blanks])
        spans = [event for event in orjson.loads(b"[%s]" % body) if event["ph"] == "X" and event["ts"]]
        self.first, self.last = min(e["ts"] for e in spans), max(e["ts"] + e["dur"] for e in spans)

    def write(self, path: Path, copies: int, period_us: int) -> None:
        strides = np.full(len(self.values), int(self.values[self.keys != b"ts"].max()) + 1)
        strides[self.keys == b"ts"] = period_us
        for counter in (b"ProfilerStep#", b"Seq"):  # these go on counting, alike on all ranks
            if (counting := self.keys == counter).any():
                strides[counting] = np.ptp(self.values[counting]) + 1
        with path.open("wb") as file:
            file.write(self.head)
            for copy in range(copies):
                file.write(b"," * bool(copy) + self.template % tuple((self.values + copy * strides).tolist()))
            file.write(self.tail)


def repeat(traces: Sequence[Trace], folder: Path, megabytes: float) -> Path:
    """Write each trace into `folder`, repeated until it is about `megabytes` long."""
    folder.mkdir(parents=True)
    period = int(max(trace.last for trace in traces) - min(trace.first for trace in traces)) + 100
    copies = max(round(megabytes * 1e6 / traces[0].size), 1)
    for number, trace in enumerate(traces):
        trace.write(folder / f"rank{number}.json", copies, period)
    return folder
