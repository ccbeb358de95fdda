"""Synthetic batches of sends and receives."""

from tests.drawn import COMM, US, Drawn

MIB = 2**20


def batch(rank, issue, start, end, *calls):
    for place, (kind, peer, size) in enumerate(calls):
        metadata = {
            "Collective name": kind, "dtype": "Float", "In msg nelems": size // 4, "Process Group Name": "0",
            "Group size": rank.world_size, "Dst Rank" if kind == "send" else "Src Rank": peer,
        }  # fmt: skip
        rank.span("record_param_comms", issue + 5 * place, issue + 5 * place + 4, **metadata)
    return rank.label("nccl:coalesced", issue + 30, issue + 40).kernel(
        issue + 32, start, end, "ncclDevKernel_SendRecv", COMM
    )


def stage(rank, world_size=2):
    return Drawn(rank, world_size).step(1, 0, 2000).kernel(1, 5, 50)


def test_a_batch_takes_its_sizes_and_peer_from_the_records_before_it(diagnose):
    first, second = stage(0), stage(1)
    batch(first, 100, 150, 500, ("send", 1, MIB), ("send", 1, 2 * MIB))
    batch(second, 100, 400, 500, ("recv", 0, MIB), ("recv", 0, 2 * MIB))
    batch(first, 600, 900, 1100, ("send", 1, 4 * MIB), ("recv", 1, MIB))
    batch(second, 600, 650, 1100, ("recv", 0, 4 * MIB), ("send", 0, MIB))
    analysis = diagnose(first, second).analysis
    assert analysis.collectives.select("rank", "kind", "payload", "peer", "transfer").rows() == [
        (0, "send", 3 * MIB, 1, 100 * US),
        (0, "send_recv", 4 * MIB, 1, 200 * US),
        (1, "recv", 3 * MIB, 0, 100 * US),
        (1, "send_recv", 4 * MIB, 0, 200 * US),
    ]
    assert analysis.buckets.select("stage", "kind").rows() == [
        (0, "send"),
        (0, "send_recv"),
        (1, "recv"),
        (1, "send_recv"),
    ]


def test_a_batch_with_two_peers_names_both_and_has_only_a_bound(diagnose):
    middle = batch(stage(1, 3), 100, 150, 500, ("send", 2, MIB), ("recv", 0, MIB))
    row = diagnose(middle).analysis.collectives.row(0, named=True)
    assert (row["peers"], row["peer"], row["transfer_is_bound"], row["stage"]) == ([0, 2], None, True, 1)
