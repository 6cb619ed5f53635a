"""Pictures on a GPU, in bf16: with the decode graphs, strides, the decode pass and our attention kernels."""

from importlib.machinery import PathFinder

import numpy as np
import pytest
import torch

from spmd_rl.compat import fused_tower_rope
from spmd_rl.config import OptimConfig
from spmd_rl.system.distributed import join

from support import runs, seeing
from support.ranks import on_gpu

pytestmark = pytest.mark.gpu
WITH_FLA = pytest.mark.skipif(PathFinder.find_spec("fla") is None, reason="needs fla-core")
NAMES = [pytest.param(name, marks=[WITH_FLA] if name.startswith("qwen3.5") else []) for name in seeing.SEEING]


def sample_around_an_update(folder, chats):
    with join() as mesh:
        trainer, tower = seeing.seeing_trainer(folder, mesh, OptimConfig(lr=3e-3), "bf16", train_vision=True)
        fused_tower_rope.apply(tower.vision.config.model_type)
        generator = runs.new_generator(
            folder, trainer, mesh, kv_cache_bytes=2**28, dtype="bf16", longest=seeing.room_for(chats), tower=tower
        )
        rounds = []
        for _ in range(2):
            batch, sampled = seeing.sample_chats(generator, chats, new_tokens=40)
            rounds.append(
                (batch, sampled, trainer.logprobs(batch).cpu().numpy(), tower.rows(chats[0].pictures[0]).cpu())
            )
            trainer.forward_backward(batch, lambda outputs: {"loss": outputs.logprobs.sum()}, last=True)
            trainer.optim_step()
            generator.wake()
        return rounds


@pytest.mark.parametrize("name", NAMES)
def test_the_generator_and_the_trainer_see_what_transformers_sees(seeing_model, name):
    """Rounding is measured against the difference that the wrong picture makes."""
    folder = seeing_model(name)
    chats = [chat for chat in seeing.mixed_chats(folder) for _ in range(3)]
    first, second = on_gpu(sample_around_an_update, folder, chats)
    batch, sampled, trained, rows = first
    _, sampled_later, trained_later, rows_later = second
    pixels = seeing.Pixels(folder)
    with torch.no_grad():
        wanted = pixels.logprobs(chats, batch).numpy()
        misled = pixels.logprobs(chats[3:6], batch.select(range(3))).numpy()  # the same text, with another picture
    wrong = np.abs(misled - wanted[: len(misled)]).mean()
    gaps = {"generator": sampled - wanted, "trainer": trained - wanted, "updated": sampled_later - trained_later}
    means = {side: float(np.abs(gap).mean()) for side, gap in gaps.items()}
    print(f"{name}: {means}, and {wrong:.4f} with the wrong picture")
    assert max(means.values()) < min(0.06 if "moe" in name else 0.03, wrong / 4)  # rounding may choose other experts
    assert not torch.equal(rows, rows_later)
