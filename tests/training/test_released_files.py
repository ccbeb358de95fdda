"""Version 1 plans and facts, as the release wrote them."""

import json

import pytest

import tracelens
from tracelens.model.plan import read_plan, write_plan


@pytest.fixture
def released(fixtures):
    return fixtures / "released" / "33ccb0a"


@pytest.mark.parametrize("name", ["simplefsdp-plan.json", "fsdp2-plan.json"])
def test_a_released_plan_opens_whole_and_is_written_as_the_release_wrote_it(released, tmp_path, name):
    write_plan(read_plan(released / name), tmp_path / name)
    assert json.loads((tmp_path / name).read_text()) == json.loads((released / name).read_text())


def test_a_released_plan_gives_the_facts_that_it_gave_in_the_release(released):
    torch = pytest.importorskip("torch")
    from tracelens.training.facts import run_facts

    captured = tracelens.load(released / "capture").first.info.header.captured
    assert captured["version"] == 1
    assert [parameter["name"] for parameter in captured["parameters"]] == ["weight", "bias"]
    options = tracelens.compile_options(released / "simplefsdp-plan.json")
    facts = run_facts(torch.compile(torch.nn.Linear(3, 5), options=options), None)
    assert facts["compile_options"] == captured["compile_options"] != {}
    assert facts["parameters"] == captured["parameters"]
