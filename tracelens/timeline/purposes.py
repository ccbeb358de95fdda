"""What each collective is for. The first rule that applies decides, and is kept as its evidence."""

from collections.abc import Mapping
from math import prod

import polars as pl

from tracelens.model.run import EVIDENCE, PURPOSE, Group
from tracelens.model.terms import POINT_TO_POINT, REDUCTIONS, SCALARS, Evidence, Kind, Phase, Purpose, Traffic
from tracelens.timeline import names
from tracelens.timeline.descriptions import described_traffic
from tracelens.timeline.spans import NONE, Trace
from tracelens.timeline.tensors import Shape

NORMS = 64 * 1024  # bytes; clipping reduces one norm for each parameter
KIND, PAYLOAD, PHASE = pl.col("kind"), pl.col("payload"), pl.col("phase")
SEEN_ISSUED = pl.col("issued").is_not_null() & ~pl.col("replayed")
Rule = tuple[pl.Expr, Purpose, Evidence | pl.Expr]


def with_context(trace: Trace, table: pl.DataFrame, anchors: pl.DataFrame) -> pl.DataFrame:
    """Add what the host was doing around each call."""

    def inside(pattern: str) -> pl.Series:
        return pl.Series(trace.nest(pattern).around(anchors) != NONE)

    outermost = trace.ops.column("name_id", trace.ops.outermost_around(anchors))
    is_plumbing = trace.matches(f"{names.FUNCTIONAL_CALL}|{names.C10D_CALL}|{names.COMMS_RECORD}|{names.STEP}")
    in_op = pl.Series([name is not None and not is_plumbing[name] for name in outermost], dtype=pl.Boolean)
    return table.with_columns(
        label=pl.when(pl.col("module").is_not_null() | inside(names.FSDP1_ISSUE)).then(True),
        in_hook=inside(names.GRADIENT_HOOK),
        in_ddp=inside(names.DDP_FORWARD),
        functional=inside(names.FUNCTIONAL_CALL),
        handover=KIND.is_in(POINT_TO_POINT) & ~in_op & SEEN_ISSUED,
    )


def with_purposes(
    trace: Trace,
    table: pl.DataFrame,
    groups: Mapping[str, Group],
    sharding: Mapping[str, Evidence],
    stepped: set[Shape],
) -> pl.DataFrame:
    described = {key: described_traffic(group.description) for key, group in groups.items()}
    table = table.with_columns(
        described=pl.col("group").replace_strict(described, default=None, return_dtype=pl.String),
        sharding=pl.col("group").replace_strict(dict(sharding), default=None, return_dtype=pl.String),
        stepped=pl.Series(
            [_is_stepped(shapes, stepped) for shapes in table["member_shapes"].to_list()], dtype=pl.Boolean
        ),
    )
    table = _with_sharding_by_phase(table)
    purpose, evidence = pl.lit(Purpose.UNKNOWN.value), pl.lit(Evidence.NONE.value)
    for applies, meaning, reason in reversed(_rules(trace)):
        purpose = pl.when(applies).then(pl.lit(meaning.value)).otherwise(purpose)
        evidence = (
            pl.when(applies).then(pl.lit(reason.value) if isinstance(reason, str) else reason).otherwise(evidence)
        )
    return table.with_columns(purpose=purpose.cast(PURPOSE), evidence=evidence.cast(EVIDENCE))


def _is_stepped(shapes: list[list[int]] | None, stepped: set[Shape]) -> bool:
    return bool(shapes) and all(tuple(shape) in stepped and prod(shape) > 1 for shape in shapes or ())


def _group_has(kinds: tuple[Kind, ...], *phases: Phase) -> pl.Expr:
    return (KIND.is_in(kinds) & PHASE.is_in(phases) & (PAYLOAD > SCALARS).fill_null(True)).any().over("group")


def _with_sharding_by_phase(table: pl.DataFrame) -> pl.DataFrame:
    """The order of kinds is only a guess until the phases confirm it, and they can show it in a single pair."""
    order = pl.lit(Evidence.ORDER_OF_KINDS.value)
    confirmed = (
        _group_has((Kind.ALL_GATHER,), Phase.FORWARD)
        & _group_has((Kind.REDUCE_SCATTER,), Phase.BACKWARD)
        & ~_group_has((Kind.REDUCE_SCATTER,), Phase.FORWARD)
        & ~pl.col("described").is_in([Traffic.TENSOR, Traffic.CONTEXT, Traffic.EXPERT]).fill_null(False)
        & pl.col("label").is_null().all()  # beside a wrapper, that is how context parallelism gathers its keys
    )
    surer = pl.when(pl.col("sharding") != order).then("sharding")
    return table.with_columns(sharding=pl.coalesce(surer, pl.when(confirmed).then(order)))


def _rules(trace: Trace) -> list[Rule]:
    gather, scatter, all_reduce = (kind == KIND for kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER, Kind.ALL_REDUCE))
    reduces, all_to_all = KIND.is_in(REDUCTIONS), KIND == Kind.ALL_TO_ALL
    in_passes = PHASE.is_in([Phase.FORWARD, Phase.BACKWARD]).fill_null(False)
    backward, after_passes = PHASE == Phase.BACKWARD, PHASE.is_in([Phase.OPTIMIZER, Phase.OTHER])
    labelled, shards, described = pl.col("label").is_not_null(), pl.col("sharding").is_not_null(), pl.col("described")
    recorded = pl.col("positions").is_not_null()
    routes, embeds = (pl.lit(bool(trace.matches(name).any())) for name in (names.ROUTER, names.EMBEDDING_TABLES))

    # HSDP reduces between replicas just before the reduce-scatter, or just after it.
    gradient = pl.when(scatter & shards & ~(after_passes & (PAYLOAD <= SCALARS)))
    whole, shard = gradient.then(PAYLOAD), gradient.then(PAYLOAD // pl.col("group_size"))
    sizes = whole.append(shard).drop_nulls().implode()
    feeds_scatter = all_reduce & backward & PAYLOAD.is_in(sizes)
    moves_activations = described.is_in([Traffic.TENSOR, Traffic.CONTEXT, Traffic.EXPERT])
    # Where activations are reduced too, only the neighbour of a gradient's reduce-scatter is a gradient.
    splits_sequence = _group_has((Kind.REDUCE_SCATTER,), Phase.FORWARD)
    reduces_forward = splits_sequence | (
        (all_reduce & (PHASE == Phase.FORWARD) & (PAYLOAD > NORMS / 16).fill_null(True)).any().over("group")
    )
    holds_gradients = (reduces & backward & (PAYLOAD > SCALARS).fill_null(True)).any()
    in_graph = (pl.col("functional") | pl.col("replayed")) & ~labelled.any().over("group")
    tiny_parameter = shards & in_graph & in_passes & (gather | scatter) & pl.col("dtype").str.contains("fp|bf")
    few_numbers = (PAYLOAD <= SCALARS) & ~tiny_parameter.fill_null(False) & ~all_to_all
    norms = after_passes & holds_gradients & (PAYLOAD <= NORMS) & all_reduce & ~pl.col("stepped")
    counts = (PAYLOAD <= NORMS) & pl.col("dtype").str.contains("int|bool") & ~all_to_all & ~shards
    forward_size = (PHASE == Phase.FORWARD).any().over("group", "kind", "payload")
    norm_weights = splits_sequence & all_reduce & backward & ~forward_size & (PAYLOAD <= 2 * NORMS)
    return [
        (recorded & gather, Purpose.PARAMETERS, Evidence.GRAPH_RECORD),
        (recorded, Purpose.GRADIENTS, Evidence.GRAPH_RECORD),
        (labelled & gather, Purpose.PARAMETERS, Evidence.WRAPPER_LABEL),
        (labelled & reduces, Purpose.GRADIENTS, Evidence.WRAPPER_LABEL),
        (pl.col("in_hook") & reduces & ~moves_activations, Purpose.GRADIENTS, Evidence.GRADIENT_HOOK),
        (feeds_scatter & ~(reduces_forward & (PAYLOAD > NORMS)), Purpose.GRADIENTS, Evidence.FEEDS_SCATTER),
        ((KIND == Kind.BARRIER) | few_numbers | norms | counts, Purpose.BOOKKEEPING, Evidence.SCALARS),
        (norm_weights, Purpose.GRADIENTS, Evidence.NORM_WEIGHTS),
        (pl.col("in_ddp") & (KIND == Kind.BROADCAST), Purpose.BOOKKEEPING, Evidence.BUFFERS),
        (all_to_all & (described == Traffic.EXPERT), Purpose.TOKENS, Evidence.DESCRIPTION),
        (all_to_all & moves_activations, Purpose.ACTIVATIONS, Evidence.DESCRIPTION),
        (all_to_all & embeds, Purpose.ACTIVATIONS, Evidence.EMBEDDING_TABLES),
        (all_to_all & routes, Purpose.TOKENS, Evidence.ROUTER),
        (all_to_all, Purpose.UNKNOWN, Evidence.NONE),
        (KIND.is_in(POINT_TO_POINT) & (described == Traffic.CONTEXT), Purpose.ACTIVATIONS, Evidence.DESCRIPTION),
        (pl.col("handover"), Purpose.ACTIVATIONS, Evidence.BETWEEN_STAGES),
        (KIND.is_in(POINT_TO_POINT) & SEEN_ISSUED, Purpose.ACTIVATIONS, Evidence.INSIDE_OP),
        (
            labelled.any().over("group") & gather & SEEN_ISSUED & (PAYLOAD <= NORMS),
            Purpose.BOOKKEEPING,
            Evidence.SCALARS,
        ),
        (shards & gather & ~(after_passes & holds_gradients), Purpose.PARAMETERS, pl.col("sharding")),
        (shards & (scatter | (reduces & backward)), Purpose.GRADIENTS, pl.col("sharding")),
        (moves_activations & ~(after_passes & holds_gradients), Purpose.ACTIVATIONS, Evidence.DESCRIPTION),
        (reduces_forward & in_passes & ~shards, Purpose.ACTIVATIONS, Evidence.REDUCES_IN_FORWARD),
        (reduces & ~(PHASE == Phase.FORWARD) & pl.col("stepped"), Purpose.GRADIENTS, Evidence.OPTIMIZER_SHAPES),
        (reduces & PHASE.is_in([Phase.BACKWARD, Phase.OPTIMIZER]), Purpose.GRADIENTS, Evidence.REDUCES_AFTER_FORWARD),
        (reduces & described.is_in([Traffic.DATA, Traffic.HSDP]), Purpose.GRADIENTS, Evidence.DESCRIPTION),
        (
            KIND.is_in([Kind.ALL_GATHER, Kind.BROADCAST])
            & (after_passes | pl.col("in_optimizer"))
            & _group_has(REDUCTIONS, Phase.BACKWARD, Phase.OPTIMIZER),
            Purpose.UPDATE,
            Evidence.FOLLOWS_OPTIMIZER,
        ),
        (reduces & (PAYLOAD <= NORMS / 16) & in_passes, Purpose.BOOKKEEPING, Evidence.SCALARS),
    ]
