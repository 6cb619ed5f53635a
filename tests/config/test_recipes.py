"""Every shipped recipe: a run at tiny size, and for those that cannot run here, the plan at full size."""

import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from spmd_rl import GRPO
from spmd_rl.config.recipe import recipe_names
from spmd_rl.model.families import find_model
from spmd_rl.plan.footprint import GIB, Footprint, Workload
from spmd_rl.plan.layout import check_layout, engine_layout
from spmd_rl.plan.memory import plan_memory
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER

from support import mostly_slow, runs, tiny
from support.ranks import on_ranks

UNSENT = "--hub.push", None, "--log.wandb", None
TINY = {  # the model of the same family, and what else must shrink
    "quickstart": ("llama", []),
    "quickstart-lora": ("llama", []),
    "gsm8k": ("qwen2", []),
    "dapo": ("qwen2", ["--overlong.buffer", 1, "--overlong.no-filter"]),  # a completion of one token is always cut off
    **dict.fromkeys(("dr-grpo", "rloo", "gspo", "cispo", "grpo-kl", "masked-importance"), ("qwen2", ())),
    **dict.fromkeys(("maxrl", "sapo", "dppo", "off-policy-mask"), ("qwen2", ())),
    "gdpo": ("qwen2", ["--overlong.buffer", 1]),
    "llama-3.1-8b": ("llama3", []),
    "qwen3-30b-a3b": ("moe", ["--parallel.ep", 2]),
    "qwen3.5-2b": ("qwen3.5", []),
    "gemma-3-1b": ("gemma3", []),
    "gemma-4-e2b": ("gemma4-small-vision", ["--steps", 10]),
    "gemma-4-31b": ("gemma4-vision", ["--parallel.tp", 1, "--steps", 10]),
    "gemma-4-26b-a4b": ("gemma4-moe-vision", ["--parallel.ep", 1, "--steps", 10]),
    "gpt-oss-20b": ("gpt-oss", ["--parallel.ep", 1]),
    "glm-4.5-air": ("glm", ["--parallel.tp", 1, "--parallel.ep", 1]),
    "glm-4.7-flash": ("glm-flash", ["--parallel.ep", 1]),
    "moonlight-16b-a3b": ("moonlight", ["--parallel.ep", 1]),
    "deepseek-v3": ("deepseek", ["--parallel.tp", 1, "--parallel.ep", 1]),
    "open-r1-demo": ("qwen2", [*UNSENT, "--rollout.samples-per-prompt", 8, "--optim.decay", "constant"]),
    "verl-qwen3-8b": ("qwen3", [*UNSENT, "--parallel.tp", 1]),
    "w4a16": ("qwen2", []),
    "qwen3-30b-a3b-w4a16": ("moe", ["--parallel.ep", 2]),
    "nano-w4a16": ("hybrid", ["--parallel.ep", 2]),
}
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
FULL = {  # ranks, the published number of parameters, the sizes above, and the rest of config.json
    "llama-3.1-8b": (8, 8_030_261_248, (32, 4096, 32, 8, 128256), {"model_type": "llama", "intermediate_size": 14336}),
    "qwen3-30b-a3b": (
        32,
        30_532_122_624,
        (48, 2048, 32, 4, 151936),
        {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    ),
    "nano-w4a16": (
        32,
        31_577_937_344,
        (52, 2688, 32, 2, 131072),
        {"model_type": "nemotron_h", "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"}
        | {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712},
    ),
}

_GEMMA4 = {
    **{"model_type": "gemma4_text", "attention_k_eq_v": True, "global_head_dim": 512, "sliding_window": 1024},
    **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0, "max_position_embeddings": 262144},
}
PUBLIC = {  # GPUs, the sizes above, and the other values of config.json that differ from transformers' defaults
    "qwen3.5-2b": (
        1,
        (24, 2048, 8, 2, 248320),
        {"model_type": "qwen3_5_text", "intermediate_size": 6144, "linear_num_value_heads": 16}
        | {"tie_word_embeddings": True, "max_position_embeddings": 262144, "rope_theta": 1e7},
    ),
    "open-r1-demo": (
        8,
        (28, 1536, 12, 2, 151936),
        {"model_type": "qwen2", "intermediate_size": 8960, "tie_word_embeddings": True},
    ),
    "verl-qwen3-8b": (8, (36, 4096, 32, 8, 151936), {"model_type": "qwen3", "intermediate_size": 12288}),
    "gemma-3-1b": (
        1,
        (26, 1152, 4, 1, 262144),
        {"model_type": "gemma3_text", "intermediate_size": 6912, "sliding_window": 512, "sliding_window_pattern": 6}
        | {
            "rope_theta": 1000000,
            "rope_local_base_freq": 10000,
            "rope_scaling": None,
            "max_position_embeddings": 32768,
        },
    ),
    "gemma-4-e2b": (
        1,
        (35, 1536, 8, 1, 262144),
        _GEMMA4
        | {"intermediate_size": 6144, "attention_k_eq_v": False, "sliding_window": 512, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 256, "num_kv_shared_layers": 20, "max_position_embeddings": 131072}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7},
    ),
    "gemma-4-31b": (
        8,
        (60, 5376, 32, 16, 262144),
        _GEMMA4 | {"intermediate_size": 21504, "num_global_key_value_heads": 4},
    ),
    "gemma-4-26b-a4b": (
        8,
        (30, 2816, 16, 8, 262144),
        _GEMMA4
        | {"intermediate_size": 2112, "num_global_key_value_heads": 2, "enable_moe_block": True}
        | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "gpt-oss-20b": (
        8,
        (24, 2880, 64, 8, 201088),
        {"model_type": "gpt_oss", "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}},
    ),
    "glm-4.5-air": (
        8,
        (46, 4096, 96, 8, 151552),
        {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True, "num_nextn_predict_layers": 1}
        | {"partial_rotary_factor": 0.5, "rope_theta": 1000000, "rope_scaling": None},
    ),
    "glm-4.7-flash": (8, (47, 2048, 20, 20, 154880), {"model_type": "glm4_moe_lite", "rope_theta": 1000000}),
    "moonlight-16b-a3b": (
        8,
        (27, 2048, 16, 16, 163840),
        {"model_type": "deepseek_v3", "intermediate_size": 11264, "first_k_dense_replace": 1, "q_lora_rank": None}
        | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
        | {"n_group": 1, "topk_group": 1, "max_position_embeddings": 8192, "rope_theta": 50000.0},
    ),
    "deepseek-v3": (
        64,
        (61, 7168, 128, 128, 129280),
        {"model_type": "deepseek_v3", "max_position_embeddings": 163840, "rope_theta": 10000}
        | {"num_nextn_predict_layers": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
        | {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}}
        | {
            "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
            | {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0}
        },
    ),
}


@pytest.mark.parametrize("recipe", PUBLIC)
def test_a_dry_run_of_the_real_shape_counts_transformers_parameters_and_finds_a_plan(tmp_path, capsys, recipe):
    gpus, sizes, rest = PUBLIC[recipe]
    (tmp_path / "config.json").write_text(json.dumps(dict(zip(_SIZES, sizes, strict=True)) | rest))
    tiny.write_tokenizer(tmp_path / "words")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": "1+1?", "answer": 2}])
    given = {"recipe": recipe, "model.name": tmp_path, "model.tokenizer": tmp_path / "words", "plan.gpus": gpus}
    flags = [*runs.spelled(given | {"data.train": rows, "data.val": rows}), "--model.random-init", "--dry-run"]
    GRPO.train(config := GRPO.options(flags))
    print(said := capsys.readouterr().out)
    assert re.search("memory +with 79.2 GiB: KV cache", said)
    assert "weights   shared" in said
    assert "fast      packed attention" in said
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).num_parameters()
    ours = Footprint(find_model(config.model), Workload(1, 1, 1, 1), type(config)(), 1, "cuda").parameters
    assert ours == pytest.approx(whole, rel=1e-3)


@pytest.mark.parametrize(
    "recipe",
    # That one takes no rows but its library's, and learns in test_libraries.py.
    mostly_slow(name for name in recipe_names("grpo") if name not in ("reasoning-gym-sums", "pictures-quickstart")),
)
def test_the_recipe_learns_at_tiny_size_on_shared_weights(checkpoint, tmp_path, recipe):
    name, more = TINY[recipe]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"question": f"{i} - {i}?", "answer": 0} for i in range(8)])
    given = {
        "--recipe": recipe,
        "--model.name": checkpoint(name),
        "--data.train": rows,
        "--data.val": rows,
        "--data.system-prompt": None,
        "--steps": 10 if name in ("moe", "hybrid", "gpt-oss", "glm", "glm-flash", "moonlight", "deepseek") else 7,
        "--optim.lr": 1e-2,
        "--rollout.prompts-per-step": 16,
        "--rollout.max-new-tokens": 1,
        "--reward.workers": 1,
        "--output-dir": tmp_path / "run",
    }
    flags = [str(x) for x in (*(x for pair in given.items() for x in pair), *more)]
    on_ranks(GRPO.options(flags).fewest_ranks, runs.train, flags)
    start, *lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert all(x["mismatch/mult_prob_error"] < 1.001 and x["weights/shared_fraction"] == 1 for x in lines)
    assert np.mean([x["reward/mean"] for x in lines[-3:]]) > 0.5
    assert start["val/reward"] < 0.2 < 0.7 < lines[-1]["val/reward"]


# The two sides may round apart an input within an fp32 error of a boundary. With 0 to 3, the Llama has such an input.
@pytest.mark.parametrize(
    ("recipe", "name", "ranks", "numbers"),
    mostly_slow(
        [
            ("distill-w4a4", "qwen2", 1, "0123"),
            ("distill-w4a4-quickstart", "llama", 1, "4567"),
            ("distill-nano-w4a4", "hybrid", 2, "0123"),
        ]
    ),
)
def test_the_w4a4_recipe_nears_its_unquantized_self_at_tiny_size(checkpoint, tmp_path, recipe, name, ranks, numbers):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": f"{i}+{i}="} for i in numbers])
    given = {"recipe": recipe, "model.name": checkpoint(name), "data.train": rows, "data.val": rows, "steps": 12}
    given |= {"optim.lr": 5e-4, "rollout.prompts-per-step": 4, "rollout.max-new-tokens": 1, "parallel.ep": ranks}
    on_ranks(ranks, runs.train, runs.spelled(given | {"output-dir": tmp_path / "run"}), "distill")
    start, *lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert all(x["mismatch/mult_prob_error"] < 1.01 and x["weights/shared_fraction"] == 1 for x in lines)
    assert lines[-1]["val/loss"] < 0.8 * start["val/loss"]


@pytest.mark.parametrize("recipe", FULL)
def test_the_recipe_shares_and_by_its_plan_fits_at_full_size(tmp_path, recipe):
    ranks, parameters, sizes, rest = FULL[recipe]
    shape = dict(zip(_SIZES, sizes, strict=True)) | rest | {"head_dim": 128, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    config = GRPO.options(["--recipe", recipe, "--model.name", str(tmp_path), "--model.dtype", "bf16"])
    model, rollout = find_model(config.model), config.rollout
    check_layout(model, config.parallel, ranks)
    engine = engine_layout(model, config.parallel, rollout, ranks)
    prompts = rollout.prompts_per_step * engine.tp // ranks
    workload = Workload(prompts, prompts * rollout.samples_per_prompt, 256, rollout.max_new_tokens, engine)
    plan = plan_memory(model, workload, config, ranks, "cuda", 78 * GIB)
    print(plan.describe())
    assert engine.shared
    assert OFFLOAD_OPTIMIZER not in plan.savings
    assert Footprint(model, workload, type(config)(), 1, "cuda").parameters == pytest.approx(parameters, rel=1e-4)
