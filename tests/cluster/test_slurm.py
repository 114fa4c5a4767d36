"""How a SLURM job starts its nodes, with shell commands for them. tests/slurm.py runs it all on a real SLURM."""

import threading
from contextlib import ExitStack

import pytest

from raybat import RaybatError
from raybat.cluster.slurm import READY, _start_nodes, main


def test_a_node_that_is_slow_at_first_is_tried_again_and_all_end_with_the_job(tmp_path):
    up = f"echo {READY}head:1"
    nodes = f"cd {tmp_path}; {up}; if [ -e warm ]; then {up}; else touch warm; echo two: late; fi; cat; echo >> ended"
    with ExitStack() as stack:
        assert _start_nodes(stack, ["sh", "-c", nodes], 2, threading.Event()) == "head:1"
        assert (tmp_path / "ended").read_text() == "\n"
    assert (tmp_path / "ended").read_text() == "\n\n"


def test_a_node_that_never_starts_is_named():
    with pytest.raises(RaybatError, match="two: no space left"), ExitStack() as stack:
        _start_nodes(stack, ["echo", "two: no space left"], 1, threading.Event())


def test_a_job_with_no_command_says_how_to_give_one():
    assert "sbatch cloud/slurm.sbatch tune" in main([])
