"""The cases. Models keep their widths and have few layers, so the transient terms, which are hardest, weigh most."""

import random
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tracelens.estimate import MODELS, Setup
from tracelens.model.errors import TracelensError

DENSE = ("llama3.1-8b", "llama2-70b", "qwen3-32b", "gemma2-9b", "gemma3-27b", "olmo2-7b", "gpt-neox-20b", "gpt2-xl")
SPARSE = ("mixtral-8x7b", "qwen3-30b-a3b", "deepseek-v3", "deepseek-v2-lite", "llama4-scout", "gpt-oss-20b")


class Case(NamedTuple):
    preset: str
    layers: int
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"{self.preset}, {self.layers} layers, " + ", ".join(f"{k} {v}" for k, v in self.settings.items())

    @property
    def setup(self) -> Setup:
        model = MODELS[self.preset]
        experts = model.experts and replace(model.experts, layers=self.layers - (model.expert_layers < model.layers))
        return Setup(model=replace(model, layers=self.layers, experts=experts), **self.settings)


def drawn(count: int, compiled: bool) -> list[Case]:
    """It goes round the families, and draws the settings at random."""
    chance, presets = random.Random(f"1 {compiled}"), [*DENSE, *SPARSE]
    chance.shuffle(presets)
    return [_draw(chance, presets[at % len(presets)], compiled) for at in range(count)]


def _draw(chance: random.Random, preset: str, compiled: bool) -> Case:
    while True:
        tp = chance.choice((1, 1, 2, 4, 8))
        settings: dict[str, Any] = {
            "gpus": tp * chance.choice((8, 16, 32, 64, 128, 256, 512)),
            "tp": tp,
            "seq_len": chance.choice((1024, 4096, 8192, 32768)),
            "checkpointing": chance.choice(("none", "selective", "full")),
            "prefetch": chance.choice((1, 1, 2)),
        }
        if compiled:
            settings |= {"compile": "whole", "bucket_mb": chance.choice((None, 256, 1024))}
        else:
            settings |= chance.choice(_FSDP2_VARIANTS)
            settings |= {"ep": chance.choice((1, 4, 8, 8, 32))} if preset in SPARSE else {}
        if settings.pop("accumulate", False):
            settings["global_batch"] = 2 * settings["gpus"] // tp
        settings["gpus"] *= settings.get("pp", 1) * settings.get("replicate", 1)
        case = Case(preset, 2 if compiled else 6, settings)
        with suppress(TracelensError):
            setup = case.setup
            # Loss parallelism has no chunks, and a tied table cannot span two stages.
            if not (tp > 1 and setup.loss == "chunked") and not (setup.pp > 1 and setup.model.tied_embeddings):
                return case


_FSDP2_VARIANTS: tuple[dict[str, Any], ...] = (
    {},
    {},
    {"loss": "chunked"},
    {"accumulate": True},
    {"reshard_after_forward": False},
    {"bucket_mb": 2048},
    {"replicate": 2},
    {"lora_rank": 64},
    {"frozen_layers": 3},
    {"optimizer": "sgd"},
    {"pp": 2},
)

_FSDP2, _SIMPLE_FSDP = drawn(42, compiled=False), drawn(8, compiled=True)
SHAPING = _FSDP2[:14] + _SIMPLE_FSDP[:4]  # the formulas were written with these in view
HELD_OUT = _FSDP2[14:] + _SIMPLE_FSDP[4:]  # these were first read once the formulas were written
