"""FSDP1: `FullyShardedDataParallel`. Its wrapping is a policy in the user's code, so only prefetching is searched."""

from tracelens.model.terms import Flavour
from tracelens.schemes.lines import NO_SYNC, bf16_policy
from tracelens.schemes.trials import Trials
from tracelens.schemes.wrapper import Wrapper
from tracelens.whatif import Edit


class Fsdp1(Wrapper):
    flavours = (Flavour.FSDP1,)
    tunes = "prefetching"
    unsearched = "FSDP1's wrapping"

    def best_edit(self, trials: Trials, portable: Edit | None) -> Edit | None:
        return trials.simplest([Edit(reorder=True)])

    def lines(self, edit: Edit) -> list[str]:
        hybrid = "_HYBRID_SHARD_ZERO2" if edit.keep_parameters else "HYBRID_SHARD"
        strategy = hybrid if edit.shard_size else "SHARD_GRAD_OP"
        settings = (
            (edit.reorder or edit.prefetch, "forward_prefetch=True"),
            (edit.reorder or edit.prefetch, "backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE"),
            (edit.keep_parameters or edit.shard_size, f"sharding_strategy=fsdp.ShardingStrategy.{strategy}"),
            (edit.shard_size, "device_mesh=mesh"),
            (edit.bf16_reduce, f"mixed_precision=fsdp.MixedPrecision({bf16_policy(self.analysis)})"),
        )
        arguments = "".join(f"    {setting},\n" for applies, setting in settings if applies)
        call = (
            "from torch.distributed import fsdp\n\n"
            f"model = fsdp.FullyShardedDataParallel(\n    model,  # and your other arguments\n{arguments})"
        )
        return [call if arguments else "", NO_SYNC * edit.reduce_last_only]
