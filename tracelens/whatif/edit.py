"""A change whose effect on step time can be predicted."""

from dataclasses import dataclass, replace
from typing import Literal

from tracelens.model.terms import Activity

Wrap = Literal["module", "auto"]
_SCHEDULE = ("bucket_mb", "first_buckets_mb", "wrap", "search", "memory_budget", "reorder", "prefetch")


@dataclass(frozen=True, kw_only=True)
class Edit:
    """The defaults change nothing."""

    bucket_mb: float | None = None  # MiB of unsharded bytes; DDP's bucket cap too
    first_buckets_mb: tuple[float, ...] = ()  # caps of each phase's first buckets
    wrap: Wrap | None = None  # one bucket a block, or SimpleFSDP's greedy auto-wrapping
    # The places of the buckets above are searched, or their members too. Then `bucket_mb` and `reorder` only
    # describe the nearest that PyTorch's options come.
    search: Literal["places", "members"] | None = None
    memory_budget: int | None = None  # bytes by which a search may raise the peak, if not the run's own budget
    reorder: bool | None = None  # None keeps what the run does
    prefetch: int | None = None  # buckets gathered ahead of the one in use
    keep_parameters: bool = False  # no resharding after forward
    reduce_last_only: bool = False  # no reduction before the last micro-batch
    shard_size: int | None = None  # HSDP: shard within groups of this many ranks
    bf16_reduce: bool = False
    bandwidth_scale: float = 1.0
    on_time: tuple[int, ...] = ()  # ranks that nobody has to wait for
    without: tuple[Activity, ...] = ()  # host activity that goes away
    instant_host: bool = False  # launching takes no time; data loading and pauses stay

    @property
    def rebuckets(self) -> bool:
        return self.bucket_mb is not None or self.wrap is not None or self.search == "members"

    @property
    def reschedules(self) -> bool:
        return self.rebuckets or self.reorder is not None or self.prefetch is not None or self.search is not None

    @property
    def schedule_only(self) -> "Edit":
        return Edit(**{name: getattr(self, name) for name in _SCHEDULE})

    @property
    def without_schedule(self) -> "Edit":
        return replace(self, **{name: getattr(Edit, name) for name in _SCHEDULE})

    @property
    def changes_something(self) -> bool:
        return self != Edit()

    @property
    def fits_a_plan(self) -> bool:
        return self == replace(self.schedule_only, keep_parameters=self.keep_parameters, bf16_reduce=self.bf16_reduce)

    def merged(self, other: "Edit") -> "Edit":
        """Both changes at once."""
        return replace(self, **{name: value for name, value in vars(other).items() if value != getattr(Edit, name)})

    @property
    def flags(self) -> str:
        """Of `tracelens predict`, for the settings that a plan can hold."""
        flags = (
            (self.bucket_mb and self.search != "members", f"--bucket-mb {self.bucket_mb or 0:g}"),
            (self.wrap, f"--wrap {self.wrap}"),
            (self.search, "--exact"),
            (self.reorder and not (self.search or self.prefetch), "--reorder"),
            (self.reorder is False, "--no-reorder"),
            (self.prefetch, f"--prefetch {self.prefetch}"),
            (self.keep_parameters, "--keep-parameters"),
            (self.bf16_reduce, "--bf16-reduce"),
        )
        return " ".join(flag for applies, flag in flags if applies)

    @property
    def title(self) -> str:
        growing = " after " + ", ".join(f"{cap:g}" for cap in self.first_buckets_mb) if self.first_buckets_mb else ""
        searched = self.search == "members"
        parts = (
            (searched, "impose a searched schedule"),
            (self.bucket_mb is not None and not searched, f"bucket at {self.bucket_mb or 0:g} MiB{growing}"),
            (self.wrap == "module", "one bucket a block"),
            (self.wrap == "auto", "greedy auto-wrapping"),
            (self.search == "places", "impose a searched order"),
            (self.reorder and self.prefetch is None and not self.search, "reorder"),
            (self.reorder is False, "no reordering"),
            (self.prefetch is not None, f"prefetch {self.prefetch}"),
            (self.keep_parameters, "keep parameters after forward"),
            (self.reduce_last_only, "reduce only on the last micro-batch"),
            (self.shard_size is not None, f"shard within groups of {self.shard_size}"),
            (self.bf16_reduce, "reduce in bf16"),
            (self.bandwidth_scale != 1, f"{self.bandwidth_scale:g}× the bandwidth"),
            (self.on_time, f"rank {', '.join(map(str, self.on_time))} on time"),
            (self.without, "no " + " or ".join(activity.replace("_", " ") for activity in self.without)),
            (self.instant_host, "an instant host"),
        )
        words = [text for applies, text in parts if applies] or ["no change"]
        sentence = f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
        return sentence[0].upper() + sentence[1:]


class Inapplicable(Exception):
    """The edit cannot be simulated on this run. The message says why."""
