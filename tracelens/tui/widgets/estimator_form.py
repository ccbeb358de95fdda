"""The estimator's settings. It uses only the arrows and Enter, so the app's own keys keep working."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, get_args

from textual.binding import Binding, BindingType
from textual.content import Content
from textual.message import Message

from tracelens.estimate import DEVICES, MODELS, Device, Setup, find_device, find_model
from tracelens.estimate.setup import EXPERT_SETTINGS, FSDP_SETTINGS, Checkpointing, Compile, Loss, Optimizer, Sharding
from tracelens.model.errors import TracelensError
from tracelens.model.units import size
from tracelens.tui.widgets.bars import MUTED, muted, plain, wrapped
from tracelens.tui.widgets.canvas import short
from tracelens.tui.widgets.cursor_list import CursorList

_LABEL = 14


def _whole_number(text: str) -> int:
    try:
        return int(text.replace(",", ""))
    except ValueError:
        raise TracelensError(f"{text}: is not a whole number") from None


def _decimal(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise TracelensError(f"{text}: is not a number") from None


def _powers(first: int, last: int) -> list[int]:
    return [2**power for power in range(first, last + 1)]


def _device(device: Device) -> str:
    return f"{short(size(device.capacity_bytes))} {device.name}"


@dataclass(frozen=True)
class Field:
    label: str
    choices: Sequence[Any]
    text: Callable[[Any], str] = "{:,}".format
    parse: Callable[[str], Any] | None = _whole_number  # None: only the choices
    hint: str = "a whole number"


def _choice(label: str, choices: Sequence[Any], text: Callable[[Any], str] = str) -> Field:
    return Field(label, choices, text, None)


FIELDS = {
    "model": Field(
        "model",
        list(MODELS.values()),
        lambda model: model.name if model else "unknown",
        find_model,
        "preset or config.json",
    ),
    "device": Field("device", list(DEVICES.values()), _device, find_device, "preset, or 48GiB"),
    "gpus": Field("GPUs", _powers(0, 15)),
    "seq_len": Field("sequence", _powers(8, 20), "{:,} tokens".format),
    "global_batch": Field("global batch", [None, *_powers(0, 15)], lambda n: "auto" if n is None else f"{n:,}"),
    "tp": Field("tensor, tp", _powers(0, 5)),
    "cp": Field("context, cp", _powers(0, 7)),
    "pp": Field("pipeline, pp", _powers(0, 6)),
    "ep": Field("expert, ep", _powers(0, 8)),
    "routing_imbalance": Field("routing", (1, 1.25, 1.5, 2, 4), "{:g} × the mean".format, _decimal, "such as 1.5"),
    "micro_batch": Field("micro-batch", _powers(0, 8)),
    "sharding": _choice("sharding", get_args(Sharding), {"fsdp": "FSDP", "zero1": "ZeRO-1"}.__getitem__),
    "replicate": Field("HSDP replicas", _powers(0, 10)),
    "checkpointing": _choice("checkpointing", get_args(Checkpointing)),
    "compile": _choice("compile", get_args(Compile)),
    "loss": _choice("loss", get_args(Loss)),
    "bucket_mb": Field("bucket", [None, *_powers(5, 13)], lambda mb: "one block" if mb is None else f"{mb:,} MiB"),
    "prefetch": Field("prefetch", range(9)),
    "reshard_after_forward": _choice(
        "reshard", (None, True, False), {None: "auto", True: "after forward", False: "never"}.__getitem__
    ),
    "optimizer": _choice("optimizer", get_args(Optimizer)),
    "lora_rank": Field("LoRA", [None, *_powers(2, 9)], lambda rank: "none" if rank is None else f"rank {rank:,}"),
    "frozen_layers": Field("frozen layers", [0, *_powers(0, 7)]),
    "offload": _choice("CPU offload", (False, True), {False: "no", True: "yes"}.__getitem__),
    "virtual_stages": Field("interleaving", range(1, 9), "{:,} a rank".format),
}
_DEFAULTS = {field.name: field.default for field in fields(Setup)} | {"model": None}
MEANINGS = {
    "model": "Enter takes a preset's name or the path of a Hugging Face config.json.",
    "device": "Enter takes a preset's name or a size.",
    "gpus": "In the whole job. What tp × cp × pp leaves is the data-parallel degree.",
    "seq_len": "Tokens in one sequence.",
    "global_batch": "Sequences in a step. Auto just fills the pipeline, and searches with one a GPU.",
    "tp": "Splits each layer's matrices, with sequence parallelism.",
    "cp": "Splits each sequence.",
    "pp": "Stages, with the 1F1B schedule.",
    "ep": "Spreads the experts over ranks of the data, context and tensor degrees.",
    "routing_imbalance": "The tokens that the fullest expert-parallel GPU receives.",
    "micro_batch": "Sequences in one forward pass.",
    "sharding": "ZeRO-1 shards only the optimizer's states.",
    "replicate": "Copies of the sharded model.",
    "checkpointing": "How many activations are recomputed in backward and not kept.",
    "compile": "None is eager FSDP2, blocks is FSDP2 with compiled blocks, whole is SimpleFSDP.",
    "loss": "How cross-entropy runs, which sets how many logits are alive at once.",
    "bucket_mb": "Gathered parameters in one bucket.",
    "prefetch": "Buckets gathered ahead of the one in use.",
    "reshard_after_forward": "Frees gathered parameters until backward. Auto does, except for FSDP2 in a pipeline.",
    "optimizer": "It sets the size of the optimizer's states.",
    "lora_rank": "Trains only adapters on each block's matrices.",
    "frozen_layers": "The first blocks, and with them the embedding.",
    "offload": "Keeps sharded parameters, gradients and optimizer states on the host.",
    "virtual_stages": "Stages on each pipeline rank. Above 1 is interleaved 1F1B.",
}


class EstimatorForm(CursorList):
    BINDINGS: ClassVar[list[BindingType]] = [
        # With priority, a key takes effect before the next is routed, so fast typing reaches the right field.
        Binding("up,k", "move(-1)", "Row above", show=False, priority=True),
        Binding("down,j", "move(1)", "Row below", show=False, priority=True),
        Binding("left,h", "step(-1)", "Change", key_display="←→", tooltip="The value before; → is the one after"),
        Binding("right,l", "step(1)", "Next value", show=False),
        Binding("enter", "choose", "Type", tooltip="Type a value, such as the path of a config.json", priority=True),
    ]

    class Changed(Message):
        pass

    def __init__(self, recorded: Mapping[str, Any], ask: Callable[[str], None], *, id: str, classes: str) -> None:
        super().__init__(id=id, classes=classes)
        self.values: dict[str, Any] = {name: recorded.get(name, _DEFAULTS[name]) for name in FIELDS}
        self._ask = ask
        self._first = dict(self.values)

    @property
    def _names(self) -> list[str]:
        model = self.values["model"]
        hidden = (
            *(() if self.values["sharding"] == "fsdp" else FSDP_SETTINGS),
            *(() if model and model.experts else EXPERT_SETTINGS),
        )
        return [name for name in FIELDS if name not in hidden]

    @property
    def settings(self) -> dict[str, Any]:
        """Of the rows that are shown."""
        return {name: self.values[name] for name in self._names}

    @property
    def untouched(self) -> set[str]:
        return {name for name, value in self.values.items() if value == self._first[name]}

    @property
    def row_count(self) -> int:
        return len(self._names)

    def change(self, values: Mapping[str, Any]) -> None:
        self.values.update(values)
        self.rows_changed()
        self.post_message(self.Changed())

    def line_count(self, width: int) -> int:
        return max(self.row_count, self.size.height)

    def line(self, line: int, width: int) -> Content:
        if line >= self.row_count:
            meaning = [Content(), *wrapped(muted(MEANINGS[self._names[self.cursor]]), width)]
            fits = self.row_count + len(meaning) <= self.size.height
            return meaning[line - self.row_count] if fits and line - self.row_count < len(meaning) else Content()
        name, room = self._names[line], max(width - _LABEL - 4, 1)
        before, after = ("◂ ", " ▸") if line == self.cursor and self.has_focus else ("  ", "  ")
        value = plain(FIELDS[name].text(self.values[name])).truncate(room, ellipsis=True, pad=True)
        return Content.assemble(
            (FIELDS[name].label.ljust(_LABEL), MUTED), (before, "$primary"), value, (after, "$primary")
        )

    def action_step(self, by: int) -> None:
        name = self._names[self.cursor]
        value = self.values[name]
        choices = list(FIELDS[name].choices)
        choices += [typed for typed in dict.fromkeys((self._first[name], value)) if typed not in choices]
        if FIELDS[name].parse in (_whole_number, _decimal):
            choices.sort(key=lambda choice: -1 if choice is None else choice)
            at = max(min(choices.index(value) + by, len(choices) - 1), 0)
        else:
            at = (choices.index(value) + by) % len(choices)
        self.change({name: choices[at]})

    def action_choose(self) -> None:
        if FIELDS[name := self._names[self.cursor]].parse:
            self._ask(name)
        else:
            self.action_step(1)

    def clicked(self, x: int, line: int, chooses: bool) -> None:
        if line != self.cursor or x < _LABEL:
            super().clicked(x, line, chooses=False)
        elif x < _LABEL + 2 or x >= self.line_width - 2:
            self.action_step(-1 if x < _LABEL + 2 else 1)
        else:
            self.action_choose()
