"""What a process group's description, or a mesh axis's name, says that it is for."""

import re

from tracelens.model.terms import Traffic

# The first that applies. A flattened axis such as dp_shard_cp shards parameters.
_WORDS = (
    (r"replicate|replicas|hsdp", Traffic.HSDP), (r"shard|e?fsdp", Traffic.FSDP),
    (r"dp|ddp|data|batch|loss", Traffic.DATA), (r"e?tp|tensor|sp", Traffic.TENSOR), (r"cp|context", Traffic.CONTEXT),
    (r"pp|pipe|pipeline", Traffic.PIPELINE), (r"ep|experts?", Traffic.EXPERT),
)  # fmt: skip
_EXPERT_SHARDS = re.compile(r"efsdp|edp|mod_ep|expert")


def described_traffic(description: str) -> Traffic | None:
    words = re.split(r"[\W_]+", description.lower())
    return next((traffic for pattern, traffic in _WORDS if any(re.fullmatch(pattern, word) for word in words)), None)


def describes_expert_shards(description: str) -> bool:
    return bool(_EXPERT_SHARDS.search(description.lower()))
