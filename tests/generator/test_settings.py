"""What the engine is told, where vLLM's own reading of a model would fail."""

import numpy as np

from spmd_rl.batch import Sampling
from spmd_rl.system.distributed import join

from support import oracle, runs, tiny
from support.ranks import on_ranks
from support.training import new_trainer


def sample_after(folder, prompt_tokens):
    with join() as mesh:
        generator = runs.new_generator(folder, new_trainer(folder, mesh), mesh, longest=prompt_tokens + 40)
        return runs.sample(generator, [np.arange(prompt_tokens) % 50 + 5], Sampling())[:2]


def test_yarn_reaches_beyond_max_position_embeddings_as_qwen_configures_it(tmp_path):
    folder = tiny.write_model("qwen3-yarn", tmp_path, max_position_embeddings=320)  # 256 x 4 with YaRN
    ((batch, logprobs),) = on_ranks(1, sample_after, folder, 900)
    np.testing.assert_allclose(logprobs, oracle.scores(oracle.load(folder), batch)[0].detach(), atol=1e-4)
