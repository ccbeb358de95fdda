import json

import numpy as np
import pytest

from tests.runs import command, diagnose, handmade
from tracelens.compare import compare
from tracelens.compare.noise import measure_noise

STEADY = (2000, 2010, 1990)


@pytest.fixture
def compared(tmp_path):
    def of(a, b, keys_a=None, keys_b=None):
        first = handmade(tmp_path / "a/t.json", a, **(keys_a or {}))
        return compare(diagnose(first), diagnose(handmade(tmp_path / "b/t.json", b, **(keys_b or {}))))

    return of


@pytest.mark.parametrize(
    ("a", "b", "verdict", "fails_at_10"),
    [
        (STEADY, (2400, 2410, 2390), "slower", True),
        (STEADY, (2100, 2110, 2090), "slower", False),
        (STEADY, (2200, 2200, 2200), "slower", False),  # exactly at the limit
        (STEADY, (1500, 1510, 1490), "faster", False),
        (STEADY, STEADY, "unclear", False),
        ((1500, 2000, 2600), (1800, 2400, 2900), "unclear", False),  # the spread covers 20%
        ((2000, 2200), (3000, 3020), "slower", True),  # but two scattered steps excuse no 43%
        ((2000, 2010, 9000, 1990, 2005), (2400, 2410, 2390, 2405, 2395), "slower", True),  # nor does one pause
        ((2000, 9000, 2010), (2400, 2410, 2390), "slower", True),  # even out of three
        ((9000, 2000, 2010), (2400, 2410, 7000), "slower", True),
        ((9000, 2000, 2010), STEADY, "unclear", False),
        (STEADY, (2400,), "slower", True),
        ((2000,), (2400,), "unclear", True),
        ((2000,), (2100,), "unclear", False),
    ],
)
def test_verdict_and_gate(compared, a, b, verdict, fails_at_10):
    comparison = compared(a, b)
    assert (comparison.step_a, comparison.step_b) == (np.median(a) * 1000, np.median(b) * 1000)
    assert (comparison.verdict, comparison.gate(10).failed) == (verdict, fails_at_10)
    assert ("record at least 3 steps" in comparison.sentence) == (min(len(a), len(b)) < 3)
    assert (comparison.rows[0].tone == "same") == (verdict == "unclear")


def test_with_one_step_a_side_it_says_that_it_cannot_know(compared):
    comparison = compared([2000], [2400])
    assert comparison.headline.startswith("Too few steps to know")
    assert "goes by 10% alone" in comparison.gate(10).warning


def test_one_slow_step_of_three_is_named_and_is_not_noise(compared):
    comparison = compared((2000, 9000, 2010), STEADY)
    assert comparison.noise.margin < 0.03 * comparison.step_a
    assert "A has 1 slow step of up to 9.00 ms" in comparison.sentence


def test_the_margin_is_welchs_interval_on_a_few_samples():
    # Each has a standard deviation of 1, so the standard error is sqrt(2/3), with 4 degrees of freedom.
    assert measure_noise([1, 2, 3], [11, 12, 13]).margin == pytest.approx(2.776 * (2 / 3) ** 0.5)


@pytest.mark.parametrize("samples", [2, 3, 5, 20])
def test_two_draws_of_one_job_are_seldom_told_apart(samples):
    draws = np.random.default_rng(1).normal(100, 1, (500, 2, samples))
    alarms = sum(not measure_noise(a, b).covers(np.median(a) - np.median(b)) for a, b in draws)
    assert alarms / len(draws) < 0.08


def test_setup_differences_name_versions_and_captured_options(compared):
    def keys(version, **options):
        return {"cuda_runtime_version": version, "tracelens": {"version": 1, "compile_options": options}}

    comparison = compared(STEADY, STEADY, keys(12040), keys(12080, bucket_all_gathers_fx="all"))
    assert [(own.label, own.a, own.b) for own in comparison.differences] == [
        ("cuda runtime", "12040", "12080"),
        ("bucket_all_gathers_fx", "default", "all"),
    ]
    assert comparison.label_a != comparison.label_b


def test_what_only_one_run_recorded_is_not_a_difference(compared):
    comparison = compared(STEADY, STEADY, None, {"tracelens": {"environment": {"NCCL_ALGO": "Tree"}}})
    assert not comparison.differences
    assert ("NCCL_ALGO", "not recorded", "Tree") in [(own.label, own.a, own.b) for own in comparison.settings]


def test_the_command_is_a_gate(tmp_path):
    a, b = handmade(tmp_path / "a.json", STEADY), handmade(tmp_path / "b.json", (2400, 2410, 2390))
    failed = command("compare", a, b, "--fail-above", "10%", "--json")
    body = json.loads(failed.stdout)
    assert (failed.returncode, body["schema"], body["verdict"], body["gate"]["failed"]) == (1, 1, "slower", True)
    assert (body["step_us"], body["exposed_comm_us"]) == ({"a": 2000, "b": 2400}, {"a": 150, "b": 150})
    passed = command("compare", a, b, "--fail-above", 25)
    assert passed.returncode == 0
    assert "B is slower: 2.40 ms a step against 2.00 ms, +20%" in passed.stdout
    assert "Gate passed" in passed.stdout


@pytest.mark.parametrize("limit", ["nan", "-1", "inf", "five"])
def test_a_gate_that_means_nothing_is_bad_usage(limit):
    result = command("compare", "a", "b", f"--fail-above={limit}")
    assert (result.returncode, "not a percentage" in result.stderr) == (2, True)


def test_runs_of_one_name_are_labelled_by_where_their_paths_differ(tmp_path):
    a, b = (diagnose(handmade(tmp_path / side / "llama" / "rank0.json", [1000] * 3).parent) for side in ("old", "new"))
    comparison = compare(a, b)
    assert (comparison.label_a, comparison.label_b) == ("old/…/llama", "new/…/llama")
