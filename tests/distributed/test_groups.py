"""Sites of several ranks, sharded or not, give the results of sites that are one process each."""

import json
import sys
from pathlib import Path

import pytest
import torch
from sites.setting import write_sites
from support import start_rank, wait_for

pytestmark = pytest.mark.slow

CASES = ["relay", "long relay", "relay with a lag", "gossip", "own gossip", "own relay"]
PARAMETERS = 7 * 33 + 33 + 33 * 31 + 31 + 1 + 3 + 3


def found_by_ranks(folder, sites, over_tls, is_uneven=False):
    folder.mkdir()
    write_sites(folder, {"a": [], "b": ["a"]})
    size = sum(len(ranks) for _, ranks in sites)
    plan = json.dumps({"sites": sites, "over_tls": over_tls, "is_uneven": is_uneven})
    command = [sys.executable, Path(__file__).with_name("rank_groups.py"), folder, plan]
    ended = wait_for([start_rank(command, rank, size, folder / "store") for rank in range(size)])
    assert [status for status, _ in ended] == [0] * size, "\n".join(errors[-2500:] for _, errors in ended)
    return [torch.load(folder / f"{rank}.pt") for rank in range(size)]


@pytest.mark.parametrize("over_tls", [False, True])
def test_the_result_does_not_depend_on_how_a_site_holds_its_model(tmp_path, over_tls):
    whole = found_by_ranks(tmp_path / "whole", [("whole", [0]), ("whole", [1])], over_tls)
    layouts = {"sharded": [("sharded", [0, 2]), ("whole", [1])], "both": [("ddp", [0, 2]), ("sharded", [1, 3, 4])]}
    for name, sites in layouts.items():
        found = found_by_ranks(tmp_path / name, sites, over_tls)
        for agent, (_, ranks) in enumerate(sites):
            for case in CASES if over_tls else [*CASES, "gossip with a lag"]:
                expected = whole[agent][case]
                assert (expected["step"], expected["sums"]["rows"], len(expected["sites"])) == (23, 24, 2)
                for rank in ranks:
                    for key in ("model", "sums", "step"):
                        torch.testing.assert_close(found[rank][case][key], expected[key], rtol=0, atol=1e-9)
                assert sum(found[rank][case]["kept"] for rank in ranks) == expected["kept"]
                assert [found[rank][case]["bytes"] for rank in ranks] == [expected["bytes"], *[0] * len(ranks[1:])]
                check_saved_rounds(found[ranks[0]][case]["saved"], expected["saved"])
        if over_tls:
            check_rejoining(found, sites)
    assert [found[rank]["relay"]["kept"] for rank in (1, 3, 4)] == [2 * 512, 2 * 512, 2 * (PARAMETERS - 1024)]


def test_what_happens_at_one_owner_counts_for_its_whole_site(tmp_path):
    found = found_by_ranks(tmp_path / "run", [("sharded", [0, 1, 2]), ("whole", [3])], over_tls=False, is_uneven=True)
    assert [each["error"] for each in found[:3]] == ["rank 2 of this site: no such row"] * 3
    assert [each["kept links"] for each in found[:3]] == [["south"], None, None]


def check_saved_rounds(ours, expected):
    for section in ("links", "buckets"):
        assert ours[section].keys() == expected[section].keys()
        for name, value in expected[section].items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(ours[section][name], value, rtol=0, atol=1e-9)
            else:
                assert ours[section][name] == value


def check_rejoining(found, sites):
    for case in ("rejoined relay", "rejoined gossip"):
        first = found[0][case]
        for agent, (_, ranks) in enumerate(sites):
            for rank in ranks:
                ours = found[rank][case]
                assert (ours["step"], ours["sites"]) == (50, ["a", "b"])
                assert ours["joined_at"] >= [10, 28][agent]
                assert ours["model"]["count"] >= 45
                assert all(
                    ours["model"][name].equal(first["model"][name]) for name in first["model"] if name != "2.bias"
                )
