"""A few cases of benchmarks/memory_oracle, which holds each term against PyTorch's own accounts."""

import pytest

pytest.importorskip("torchtitan")

from benchmarks.memory_oracle.comparison import compared, measured
from benchmarks.memory_oracle.grid import Case

CASES = [
    Case("llama3.1-8b", 2, {"gpus": 512, "tp": 4}),
    Case("llama2-70b", 3, {"gpus": 8, "seq_len": 1024, "checkpointing": "full", "prefetch": 2}),
    Case("deepseek-v3", 2, {"gpus": 256, "ep": 32, "seq_len": 4096, "checkpointing": "none"}),
    Case("llama2-7b", 1, {"gpus": 64, "compile": "whole", "checkpointing": "none"}),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_term_agrees_with_the_oracle(case):
    tolerance = 0.1 if case.setup.compile == "whole" else 0.03  # how Inductor packs tensors is only approximated
    pairs = compared(case.setup, measured(case.setup))
    for term, pair in pairs.items():
        assert pair.estimated == pytest.approx(pair.measured, abs=tolerance * pairs["total"].measured), term
    assert abs(pairs["saved activations"].error) < 0.03
