"""Which of Megatron's groups are the world's, and how many communicators a dry run counts."""

import pytest
import torch.distributed as dist

from spmd_rl.config import ParallelConfig
from spmd_rl.plan.layout import count_trainer_groups
from spmd_rl.system.distributed import join

from support.ranks import on_ranks
from support.training import EverythingLoss, mixed_batch, new_trainer


def count_used_groups(folder, parallel):
    from megatron.core import parallel_state

    with join(parallel) as mesh:
        trainer = new_trainer(folder, mesh)
        trainer.forward_backward(mixed_batch(), EverythingLoss(mixed_batch(), mesh.device), last=True)
        trainer.optim_step()
        groups = {dist.group.WORLD, *filter(None, parallel_state._global_process_group_list)}  # noqa: SLF001
        return sum(group.size() > 1 and group._get_sequence_number_for_group() > 0 for group in groups)  # noqa: SLF001


@pytest.mark.parametrize(
    ("name", "ranks", "layout", "wanted"),
    [("llama", 2, {}, 1), ("llama", 2, {"tp": 2}, 1), ("llama", 4, {"tp": 2}, 3), ("moe", 2, {"ep": 2}, 3)],
)
def test_a_step_uses_one_group_of_all_ranks_and_as_many_as_a_dry_run_counts(checkpoint, name, ranks, layout, wanted):
    parallel = ParallelConfig(**layout)
    assert on_ranks(ranks, count_used_groups, checkpoint(name), parallel) == [wanted] * ranks
    assert count_trainer_groups(parallel, ranks, has_experts=name == "moe") == wanted
