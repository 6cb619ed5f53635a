"""The types of the generator's cache and weights: what is refused, and what the plan counts."""

import pytest

from spmd_rl.config import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.grpo import GRPO
from spmd_rl.inputs.prompts import prepare_prompts
from spmd_rl.model.families import find_model
from spmd_rl.plan.layout import EngineLayout
from spmd_rl.run.cli import parse

from support import runs, tiny

FOR_A_GPU = ["--dry-run", "--plan.gpus", 1]


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("hybrid", ["--rollout.kv-dtype", "int8"], "not every layer has attention"),
        ("llama-narrow", ["--rollout.kv-dtype", "int8"], "a power of 2 from 16 on, and not 8"),
        ("llama", ["--rollout.kv-dtype", "int8", "--model.dtype", "fp32", *FOR_A_GPU], "in fp32"),
        ("hybrid", ["--rollout.kv-dtype", "fp8", *FOR_A_GPU], "not every layer has attention"),
        ("gpt-oss", ["--rollout.weight-dtype", "int8", *FOR_A_GPU], "decode pass .* attention has sinks"),
        ("llama", ["--rollout.weight-dtype", "int8", "--lora.rank", 4, *FOR_A_GPU], "LoRA"),
        ("llama", ["--rollout.weight-dtype", "int8", "--quant.format", "fp8", *FOR_A_GPU], "--quant.format"),
    ],
)
def test_a_type_that_cannot_work_is_refused_with_its_flag_and_the_reason(checkpoint, tmp_path, name, flags, reason):
    config = parse(GRPO.Config, runs.flags(checkpoint(name), tmp_path, *flags), "grpo")
    with (
        pytest.raises(UsageError, match=f"{flags[0]} {flags[1]} is impossible, because .*{reason}"),
        prepare_prompts(config),
    ):
        pass


@pytest.mark.parametrize("flag", ["--rollout.kv-dtype", "--train.products"])
def test_both_uses_of_fp8_are_refused_for_a_planned_a100(checkpoint, tmp_path, flag):
    flags = runs.flags(checkpoint("qwen3-bf16"), tmp_path, flag, "fp8", *FOR_A_GPU, "--plan.card", "a100")
    with (
        pytest.raises(UsageError, match=f"{flag} fp8 .*needs a GPU such as the H100"),
        prepare_prompts(parse(GRPO.Config, flags, "grpo")),
    ):
        pass


@pytest.mark.parametrize(
    ("kv_dtype", "device", "entry_bytes"),
    [("auto", "cuda", 512), ("model", "cuda", 512), ("fp8", "cuda", 256), ("int8", "cuda", 260), ("int8", "cpu", 512)],
)
def test_the_plan_counts_each_heads_key_and_value_with_their_scales(tmp_path, kv_dtype, device, entry_bytes):
    folder = tiny.write_model("qwen3", tmp_path, head_dim=128, num_hidden_layers=3, num_key_value_heads=2)
    per_token, _ = EngineLayout(kv_dtype=kv_dtype).cache_bytes(
        find_model(ModelConfig(str(folder), dtype="bf16")), device
    )
    assert per_token == 3 * 2 * entry_bytes
