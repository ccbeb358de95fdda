import pytest

from tests.drawn import Drawn


def mesh_of(diagnose, world_size, host, devices, loaded=None, local_world_size=None):
    """A synthetic step with tensor parallelism between neighbours, and FSDP between every second rank."""
    ranks = []
    for number in loaded or range(world_size):
        header = {"deviceProperties": [{"id": index, "name": "NVIDIA H100"} for index in range(devices)]}
        if host:
            header["host_name"] = host(number)
        if local_world_size:
            header["tracelens"] = {"version": 1, "environment": {"LOCAL_WORLD_SIZE": local_world_size}}
        rank = Drawn(number, world_size, **header).step(1, 0, 1000).forward(0, 900).kernel(10, 20, 90)
        pair, alternate = [number // 2 * 2, number // 2 * 2 + 1], list(range(number % 2, world_size, 2))
        for issue, members, use in ((100, pair, "tp"), (300, alternate, "fsdp")):
            described = {"Process Group Description": f"mesh_{use}"}
            rank.collective(
                "all_gather", issue, issue + 10, issue + 90, ranks=members, group=f"{use}{members[0]}", **described
            )
        ranks.append(rank)
    analysis = diagnose(*ranks).analysis
    return analysis.topology, *(axis.name for axis in analysis.axes)


def hosts_of(size):
    return lambda rank: f"gpu-{rank // size}"


@pytest.mark.parametrize(
    ("world_size", "host", "devices", "more", "expected"),
    [
        pytest.param(8, hosts_of(4), 8, {}, (4, "host names"), id="half of each host is used"),
        pytest.param(4, hosts_of(2), 1, {}, (2, "host names"), id="one visible device"),
        pytest.param(4, hosts_of(4), 1, {}, (4, "host names"), id="one visible device on one host"),
        pytest.param(16, hosts_of(4), 1, {"loaded": [0, 3, 4]}, (4, "host names"), id="three ranks settle it"),
        pytest.param(16, hosts_of(4), 1, {"loaded": [0, 1]}, (None, None), id="two ranks do not"),
        pytest.param(16, hosts_of(4), 4, {"loaded": [0]}, (4, "device count"), id="one rank"),
        pytest.param(4, None, 8, {}, (4, "device count"), id="fewer ranks than devices"),
        pytest.param(4, None, 1, {}, (None, None), id="no names and one visible device"),
        pytest.param(4, lambda _: "host", 1, {}, (None, None), id="a placeholder"),
        pytest.param(4, lambda _: "cluster", 2, {}, (2, "device count"), id="one name on too many ranks"),
        pytest.param(16, None, 1, {"loaded": [0], "local_world_size": "4"}, (4, "LOCAL_WORLD_SIZE"), id="captured"),
        pytest.param(16, None, 1, {"loaded": [0], "local_world_size": "0"}, (None, None), id="captured nonsense"),
        pytest.param(4, hosts_of(2), 1, {"local_world_size": "1"}, (2, "host names"), id="a launcher for each rank"),
    ],
)
def test_ranks_per_node(diagnose, world_size, host, devices, more, expected):
    topology, *_ = mesh_of(diagnose, world_size, host, devices, **more)
    assert (topology.ranks_per_node, topology.evidence) == expected


def test_an_axis_within_nodes_does_not_contend_with_one_across_them(diagnose):
    topology, fsdp, tensor = mesh_of(diagnose, 8, hosts_of(4), 4)
    assert (topology.crosses_nodes(fsdp), topology.crosses_nodes(tensor)) == (True, False)
    assert topology.placements[fsdp].ranks_in_node == 2
    assert topology.link_of(fsdp) != topology.link_of(tensor)


def test_ranks_dealt_to_hosts_in_turn(diagnose):
    topology, fsdp, tensor = mesh_of(diagnose, 4, lambda rank: f"gpu-{rank % 2}", 2)
    assert (topology.ranks_per_node, topology.crosses_nodes(fsdp), topology.crosses_nodes(tensor)) == (
        None,
        False,
        True,
    )


def test_axes_of_unknown_place_are_taken_to_contend(diagnose):
    topology, fsdp, tensor = mesh_of(diagnose, 4, None, 1)
    assert (topology.crosses_nodes(fsdp), topology.crosses_nodes(tensor)) == (None, None)
    assert topology.link_of(fsdp) == topology.link_of(tensor)


def test_all_axes_of_a_cpu_run_share_one_link(corpus, diagnosed):
    analysis = diagnosed(corpus / "torchtitan" / "graph-llama-tp").analysis
    links = [analysis.topology.link_of(axis.name) for axis in analysis.axes]
    assert len(links) > 1
    assert len(set(links)) == 1
