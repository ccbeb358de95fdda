from fixtures.torchrun import torchrun
from tests.trainers.truth import ask, check, read_truth


def test_the_installed_graph_trainer_is_read_rightly_and_its_bucketing_is_predicted(tmp_path):
    options = "--model qwen3 --layers 3 --loss-chunks 4 --no-bucketed --profiled-steps 2"  # like no recording
    torchrun("fixtures.titan", [tmp_path, *options.split()], ranks=2)
    check(tmp_path)

    (counts,) = read_truth(tmp_path)["stages"]
    unbucketed = sum(sum(counts["fsdp"][kind].values()) for kind in ("all_gather", "reduce_scatter"))
    prediction = ask("predict", tmp_path, "--bucket-mb", "32", "--reorder")  # a block has 15 MiB
    assert not prediction["declined"]
    assert prediction["collectives_per_step"] < unbucketed / 2
