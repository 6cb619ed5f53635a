"""The cache of models with windows, against sums worked out by hand."""

import json

import pytest

from spmd_rl.config import GRPOConfig, ModelConfig, RolloutConfig
from spmd_rl.model.families import find_model
from spmd_rl.plan.footprint import GIB, Workload
from spmd_rl.plan.memory import plan_memory
from spmd_rl.plan.windows import cached_windows

_GEMMA_3_1B = {"model_type": "gemma3_text", "num_hidden_layers": 26, "hidden_size": 1152, "intermediate_size": 6912}
_GEMMA_3_1B |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512}


@pytest.fixture
def gemma(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(_GEMMA_3_1B))
    return find_model(ModelConfig(str(tmp_path), dtype="bf16"))


def test_the_plan_gives_a_windows_layers_room_for_their_window(gemma):
    """A layer takes 1 KiB a token. Four keep all tokens, and vLLM pads the other 22 to 24."""
    config = GRPOConfig(rollout=RolloutConfig(ignore_eos=True))
    plan = plan_memory(gemma, Workload(32, 256, 256, 1024), config, 1, "cuda", 78 * GIB, 1000 * GIB)
    needed = 1024 * (4 * (32 * 256 + 256 * 1024) + 24 * 256 * 512)
    assert needed < plan.kv_cache_bytes < 1.2 * needed


@pytest.mark.parametrize(("longest", "keeps_windows"), [(400, False), (560, False), (768, True)])
def test_all_tokens_are_kept_where_the_padding_would_cost_more(gemma, longest, keeps_windows):
    assert (cached_windows(gemma, longest).window_share > 0) == keeps_windows
