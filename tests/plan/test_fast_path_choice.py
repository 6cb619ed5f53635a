"""Which fast paths each family and option gets on a GPU, against tables written by hand."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl.config import LoraConfig, ModelConfig
from spmd_rl.model.families import find_model
from spmd_rl.model.pretrained import FAMILIES
from spmd_rl.plan.fast_paths import FastPath, choose_fast_paths
from spmd_rl.plan.layout import EngineLayout

from support import tiny

FOR_SOME_FAMILIES = {FastPath.GENERATOR_NORMS, FastPath.DELTA_STEP}
ALL = set(FastPath) - FOR_SOME_FAMILIES
TRAINER = {path for path in FastPath if path.name.startswith("TRAINER_")}

MISSING_BY_MODEL = {
    "llama": "",
    "mistral": "",
    "qwen2": "",
    "qwen3": "",
    "mistral-window": "",
    "moe": "TRAINER_ACTIVATION",
    "glm": "TRAINER_HEADS GENERATOR_HEADS DECODE_PASS",
    "deepseek": "TRAINER_HEADS PROMPT_GRAPHS PAGED_ATTENTION GENERATOR_HEADS DECODE_PASS",
    "glm-flash": "TRAINER_HEADS PROMPT_GRAPHS PAGED_ATTENTION GENERATOR_HEADS DECODE_PASS",
    "gemma3": "DECODE_PASS",
    "gemma4": "TRAINER_HEADS GENERATOR_HEADS DECODE_PASS",
    "gpt-oss": "TRAINER_ACTIVATION GENERATOR_HEADS DECODE_PASS",
    "hybrid": "PROMPT_GRAPHS TRAINER_ACTIVATION GENERATOR_HEADS DECODE_PASS",
    "qwen3.5-text": "PROMPT_GRAPHS TRAINER_HEADS GENERATOR_HEADS",
    "qwen3.5-moe": "PROMPT_GRAPHS TRAINER_HEADS GENERATOR_HEADS",
}


def paths(names):
    return {FastPath[name] for name in names.split()}


def choose(folder, device="cuda", dtype="bf16", lora=None, engine=EngineLayout(), **options):  # noqa: B008
    return choose_fast_paths(find_model(ModelConfig(str(folder), dtype=dtype), lora=lora), device, engine, **options)


@pytest.mark.parametrize("name", MISSING_BY_MODEL)
def test_each_family_gets_its_paths(checkpoint, name):
    chosen = choose(checkpoint(name))
    assert set(chosen.obstacles) == paths(MISSING_BY_MODEL[name])
    assert chosen.active & ALL == ALL - paths(MISSING_BY_MODEL[name])
    assert (FastPath.GENERATOR_NORMS in chosen) == name.startswith(("gemma3", "qwen3.5"))
    assert (FastPath.DELTA_STEP in chosen) == name.startswith("qwen3.5")


def test_every_family_is_in_the_table(checkpoint):
    covered = {find_model(ModelConfig(str(checkpoint(name)))).architecture for name in MISSING_BY_MODEL}
    ours = [family for family in FAMILIES.values() if family.__module__.startswith("spmd_rl.")]
    assert covered == {family.architecture for family in ours}


@pytest.mark.parametrize(
    ("options", "missing", "reason"),
    [
        ({"cuda_graphs": False}, "DECODE_GRAPHS STRIDES PROMPT_GRAPHS", "--rollout.no-cuda-graphs"),
        ({"dtype": "fp32"}, "TRAINER_ATTENTION PROMPT_GRAPHS PAGED_ATTENTION DECODE_PASS", "in fp32"),
        ({"reads_pictures": True}, "PROMPT_GRAPHS", "pictures"),
        ({"engine": EngineLayout(tp=2, why_streamed="of a flag"), "lora": LoraConfig(rank=4)}, "", ""),
    ],
)
def test_an_option_costs_only_its_own_paths_and_is_named(checkpoint, options, missing, reason):
    chosen = choose(checkpoint("qwen3"), **options)
    assert chosen.active == ALL - paths(missing)
    assert all(reason in obstacle for obstacle in chosen.obstacles.values())


@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 2), (1, 2), (2, 4)])
def test_engines_that_share_experts_have_graphs_and_strides(checkpoint, tp, ep):
    chosen = choose(checkpoint("moe"), engine=EngineLayout(tp, ep))
    assert FastPath.DECODE_GRAPHS in chosen
    assert FastPath.STRIDES in chosen


@pytest.mark.parametrize("head_dim", [12, 264])
def test_heads_of_an_odd_size_cost_only_our_attention(tmp_path, head_dim):
    chosen = choose(tiny.write_model("qwen3", tmp_path, head_dim=head_dim))
    assert chosen.active == ALL - paths("PAGED_ATTENTION PROMPT_GRAPHS")


def test_a_side_that_the_run_lacks_is_not_mentioned(checkpoint):
    assert choose(checkpoint("qwen3"), engine=None).describe() == (
        "fast      packed attention, trainer's fused heads, fused norms, fused activation"
    )
    assert choose(checkpoint("qwen3"), has_trainer=False).active == ALL - TRAINER


def test_the_description_gives_each_reason_once(checkpoint):
    chosen = choose(checkpoint("gpt-oss"), has_trainer=False, cuda_graphs=False)
    assert chosen.describe().splitlines() == [
        "fast      paged attention, one-pass sampler",
        "without   decode graphs, strides, prompt graphs (--rollout.no-cuda-graphs); "
        "generator's fused heads, decode pass (attention has sinks)",
    ]


def test_a_cpu_has_no_fast_path(checkpoint):
    chosen = choose(checkpoint("gpt-oss"), "cpu")
    assert not chosen.active
    assert chosen.describe() == "fast      no fast paths, because there is no GPU"


def test_no_path_comes_without_the_one_that_it_builds_on(checkpoint):
    models = [find_model(ModelConfig(str(checkpoint(name)), dtype="bf16")) for name in MISSING_BY_MODEL]
    sizes = st.sampled_from([1, 2, 4])
    engines = st.builds(EngineLayout, sizes, sizes, st.sampled_from([None, "of a flag"]))

    @given(st.sampled_from(range(len(models))), engines, st.booleans(), st.booleans())
    def check(number, engine, cuda_graphs, reads_pictures):
        chosen = choose_fast_paths(models[number], "cuda", engine, cuda_graphs, reads_pictures)
        assert (chosen.active ^ set(chosen.obstacles)) - FOR_SOME_FAMILIES == ALL
        assert FastPath.STRIDES not in chosen or FastPath.DECODE_GRAPHS in chosen
        assert FastPath.PROMPT_GRAPHS not in chosen or FastPath.PAGED_ATTENTION in chosen
        assert FastPath.DECODE_PASS not in chosen or FastPath.GENERATOR_HEADS in chosen or FastPath.DELTA_STEP in chosen

    check()
