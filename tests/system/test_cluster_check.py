"""The check that a job of several ranks makes before it loads a model. Each rank here names a node of its own."""

import os
import re
import shutil
import socket
import threading
import time

import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from spmd_rl.config import ParallelConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.system import distributed, roll_call
from spmd_rl.system.cluster_check import Place, check_cards, check_cluster

from support import runs
from support.ranks import on_ranks, printed


def check_with_fault(fault):
    """Return the check's seconds or its message. The second rank's all-reduce has the fault."""
    rank = int(os.environ["RANK"])
    real = dist.all_reduce

    def faulty(values):
        if fault == "error":
            raise RuntimeError("the cable is out")
        real(values)
        if fault == "sum":
            values[-1] += 1
        if fault == "hang" and next(calls):
            threading.Event().wait()

    calls = iter([0, 1])
    with distributed.join(ParallelConfig(timeout=20)) as mesh:
        socket.gethostname = lambda: f"node{rank}"
        if fault and rank == 1:
            dist.all_reduce = faulty
        if fault == "hang":
            object.__setattr__(mesh, "parallel", ParallelConfig(timeout=2))
        mesh.barrier()
        start = time.process_time()
        check_cluster(mesh)
        return time.process_time() - start


def test_a_sound_job_is_told_its_speed_at_little_cost():
    assert max(on_ranks(2, check_with_fault, None)) < 0.2
    assert float(re.search(r"cluster +2 ranks on 2 node\(s\); .* sends (\S+) GB/s", printed())[1]) > 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("error", "the first exchange failed for rank 1 on node1: the cable is out"),
        ("sum", "the first exchange failed for rank 1 on node1: it gave a wrong sum"),
        ("hang", "the first exchange did not end within 2 s for rank 1 on node1;"),
    ],
)
def test_an_exchange_that_fails_names_its_node(fault, message):
    with pytest.raises(RunError, match=message):
        on_ranks(2, check_with_fault, fault)


def test_ranks_that_do_not_join_are_named_with_their_nodes_first_in_a_warning(monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(socket, "gethostname", lambda: "first")
    monkeypatch.setattr(roll_call, "_SECONDS_BEFORE_WARNING", 0.1)
    absent = "rank 0 on first and rank 2, 3 on the node with --node-rank 1 did not join within"
    with pytest.raises(RunError, match=rf"{absent} 0.3 s \(--parallel.timeout\)"):
        roll_call.wait_for_all_ranks(dist.HashStore(), rank=1, size=4, timeout=0.3)
    assert capsys.readouterr().err == f"warning: {absent} 0.1 s; the others wait for up to 0.3 s\n"


def join_unless_second():
    if os.environ["RANK"] != "1":
        with distributed.join(ParallelConfig(timeout=1)):
            pass


def test_a_job_names_the_rank_that_it_waits_for_in_vain():
    with pytest.raises(RunError, match=r"rank 1 on \S+ did not join within 1 s"):
        on_ranks(2, join_unless_second)


def test_ranks_on_one_card_are_refused_unless_nccl_was_told_of_it(capsys):
    check_cards([Place("a", "GPU-0", None), Place("a", "GPU-1", None), Place("b", None, None), Place("b", None, None)])
    assert not capsys.readouterr().out
    with pytest.raises(UsageError, match="rank 1, 2 on b have the same GPU, GPU-1"):
        check_cards([Place("a", "GPU-0", None), Place("b", "GPU-1", None), Place("b", "GPU-1", None)])
    check_cards([Place("a", "GPU-0", "first"), Place("a", "GPU-0", "second")])
    assert "warning: rank 0, 1 on a have the same GPU" in capsys.readouterr().out


def test_a_run_checks_before_it_loads(checkpoint, tmp_path):
    on_ranks(2, runs.train, runs.flags(checkpoint("llama"), tmp_path, "--steps", 1, "--checkpoint.keep", 0))
    assert printed().index("cluster   2 ranks on 1 node(s)") < printed().index("memory    ")


def run_as_nodes(flags_by_node, program):
    rank = int(os.environ["RANK"])
    os.environ["LOCAL_RANK"] = "0"
    socket.gethostname = lambda: f"node{rank}"
    runs.train(flags_by_node[rank], program)


@pytest.mark.parametrize("program", ["grpo", "eval"])
@pytest.mark.parametrize("stale", ["weights", "reward", None])
def test_a_node_with_a_stale_copy_is_named(checkpoint, tmp_path, program, stale):
    flags_by_node = []
    for node in (tmp_path / "first", tmp_path / "second"):
        model = shutil.copytree(checkpoint("llama"), node / "model")
        runs.flags(model, node)
        options = {"model.name": model, "data.train": node / "train.jsonl", "reward.fn": f"{node}/reward.py:vowels"}
        options |= {"reward.workers": 1, "rollout.max-new-tokens": 4, "output-dir": tmp_path / "run"}
        if program == "grpo":
            options |= {"steps": 1, "rollout.prompts-per-step": 2}
        flags_by_node.append(runs.spelled(options))
    if stale is None:
        on_ranks(2, run_as_nodes, flags_by_node, program)
        assert "2 ranks on 2 node(s)" in printed()
        return

    if stale == "weights":
        weights = load_file(checkpoint("llama") / "model.safetensors")
        weights["model.norm.weight"] += 0.01
        save_file(weights, model / "model.safetensors", {"format": "pt"})
    else:
        (node / "reward.py").write_text("def vowels(completions, **_):\n    return [0.0] * len(completions)\n")
    subject = {"weights": r"--model\.name", "reward": "the code of the rewards"}[stale]
    with pytest.raises(UsageError, match=f"the nodes differ in {subject}.*: rank 1 on node1 "):
        on_ranks(2, run_as_nodes, flags_by_node, program)
