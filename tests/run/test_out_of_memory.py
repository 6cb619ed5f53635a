"""A pass that runs out of memory is repeated with the next measure, where that is safe."""

import pytest
import torch

from spmd_rl import sft
from spmd_rl.errors import RunError
from spmd_rl.losses import LikelihoodLoss

from support import oracle, runs, tiny
from support.ranks import on_ranks, printed
from support.training import stored


def train_within(flags, tokens):
    """As on a device that has room for one micro-batch of any size, and then only for so many tokens."""
    calls = []

    class Tight(LikelihoodLoss):
        def __call__(self, scores):
            calls.append(len(scores.logprobs))
            if len(calls) > 1 and calls[-1] > tokens:  # the first has left its gradient behind
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().__call__(scores)

    sft.SFT.loss = lambda _, batch: Tight(batch)
    runs.train(flags, "sft")


@pytest.fixture
def flags(checkpoint, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": f"{i} and so on " * 20} for i in range(16)])
    given = {"model.name": checkpoint("moe"), "data.train": rows, "train.batch-size": 16, "steps": 2}
    return lambda name, *more: [*runs.spelled(given | {"output-dir": tmp_path / name}), *more]


def test_the_run_says_what_it_does_and_makes_the_same_updates(flags, tmp_path):
    on_ranks(1, runs.train, flags("roomy"), "sft")
    on_ranks(1, train_within, flags("tight"), 1024)
    said = [line.partition("repeating that with ")[2] for line in printed().splitlines() if "out of memory" in line]
    assert said == ["activations recomputed", "micro-batches of 1024 tokens"]
    moments = (stored(tmp_path / name / "checkpoints" / "step-000002")["exp_avg"] for name in ("tight", "roomy"))
    oracle.assert_same_gradients(*moments)


@pytest.mark.parametrize(("ranks", "more"), [(2, []), (1, ["--train.micro-batch-tokens", "2048"])])
def test_among_other_ranks_or_with_no_measure_left_it_names_the_flag(flags, ranks, more):
    with pytest.raises(RunError, match=r"out of memory while training; lower --train\.micro-batch-tokens"):
        on_ranks(ranks, train_within, flags("run", *more), 1024)
