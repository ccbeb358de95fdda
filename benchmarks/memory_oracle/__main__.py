"""Print, as Markdown, how `tracelens estimate` fares against FSDPMemTracker and Inductor.

python -m benchmarks.memory_oracle [--stored FILE] [--cases]
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.estimate_accuracy import table
from benchmarks.memory_oracle.comparison import Pair, compared, measured
from benchmarks.memory_oracle.grid import HELD_OUT, SHAPING, Case


def terms_table(groups: dict[str, Sequence[dict[str, Pair]]]) -> str:
    """A term can be 0 at the peak, so its error is a share of the measured total."""

    def cell(cases: Sequence[dict[str, Pair]], term: str) -> str:
        errors = [
            abs(pairs[term].estimated - pairs[term].measured) / pairs["total"].measured
            for pairs in cases
            if term in pairs
        ]
        return f"{median(errors):.1%}, {max(errors):.1%}" if errors else "-"

    terms = dict.fromkeys(term for cases in groups.values() for pairs in cases for term in pairs)
    headings = ["median, worst", *(f"{name} ({len(cases)})" for name, cases in groups.items())]
    return table(headings, ([term, *(cell(cases, term) for cases in groups.values())] for term in terms))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stored", type=Path, metavar="FILE", help="keep the oracles' figures here, and reuse them")
    parser.add_argument("--cases", action="store_true", help="also list each case")
    options = parser.parse_args()
    stored = json.loads(options.stored.read_text()) if options.stored and options.stored.exists() else {}

    def pairs_of(case: Case) -> dict[str, Pair]:
        if str(case) not in stored:
            stored[str(case)] = measured(case.setup)
            if options.stored:
                options.stored.write_text(json.dumps(stored))
        return compared(case.setup, stored[str(case)])

    groups = {
        f"{oracle}, {name}": [pairs_of(case) for case in cases if (case.setup.compile == "whole") == compiled]
        for oracle, compiled in (("FSDP2", False), ("SimpleFSDP", True))
        for name, cases in (("in view", SHAPING), ("held out", HELD_OUT))
    }
    print(terms_table(groups))
    if options.cases:
        totals = ((case, pairs_of(case)["total"]) for case in (*SHAPING, *HELD_OUT))
        rows = ((case, f"{total.measured / 2**30:.2f}", f"{total.error:+.1%}") for case, total in totals)
        print(f"\n{table(('case', 'measured GiB', 'error'), rows)}")


main()
