import sys
from pathlib import Path

from support import start_rank, wait_for


def test_frames_are_found_by_name_and_held_to_their_bound_and_protocol(tmp_path):
    command = [sys.executable, Path(__file__).with_name("frames.py")]
    ranks = [start_rank(command, rank, 2, tmp_path / "store") for rank in range(2)]
    printed = [rank.stdout.read().splitlines() for rank in ranks]
    assert [status for status, _ in wait_for(ranks)] == [0, 0]
    for rank, (received, too_long, other_version) in enumerate(printed):
        assert received == "['x1', 'x2', 'y1']"
        assert too_long == f"rank {1 - rank} announced a frame of 4 bytes, above the limit of 3"
        assert other_version.startswith(f"rank {1 - rank} runs another version of thinwire")
