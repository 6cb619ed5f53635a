"""The memory plan, for real model shapes on an 80 GB card."""

import functools
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl.config import GRPOConfig, LoraConfig, MemoryConfig, ModelConfig, ParallelConfig, RolloutConfig, TrainConfig
from spmd_rl.config.eval import ValidationOnlyConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.families import find_model
from spmd_rl.plan.footprint import GIB, ExtraModel, Footprint, Workload
from spmd_rl.plan.layout import EngineLayout, engine_layout
from spmd_rl.plan.memory import plan_memory
from spmd_rl.plan.out_of_memory import next_saving
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER, RECOMPUTE, RELEASE_GRADS, SLEEP, offload_saving

A = Workload(prompts=32, samples=256, prompt_tokens=256, new_tokens=512)
SHAPES = {
    "1.7b": (28, 2048, 6144, 16, True),
    "4b": (36, 2560, 9728, 32, True),
    "8b": (36, 4096, 12288, 32, False),
    "14b": (40, 5120, 17408, 40, False),
    "32b": (64, 5120, 25600, 64, False),
}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    @functools.cache
    def find(size, rank=0):
        tmp_path = tmp_path_factory.mktemp("shape")
        names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "tie_word_embeddings"
        config = {"model_type": "qwen3", "num_key_value_heads": 8, "head_dim": 128}
        (tmp_path / "config.json").write_text(json.dumps(config | dict(zip(names, SHAPES[size], strict=True))))
        return find_model(ModelConfig(str(tmp_path), dtype="bf16"), lora=LoraConfig(rank))

    return find


def plan(model, workload=A, gib=78, dp=1, host=1000, **options):
    return plan_memory(model, workload, GRPOConfig(**options), dp, "cuda", int(gib * GIB), host * GIB)


def test_the_experts_workspace_grows_with_the_engines_that_share_them(tmp_path):
    sizes = {"hidden_size": 2048, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"} | sizes))
    model = find_model(ModelConfig(str(tmp_path), dtype="bf16"))

    def working_memory(ep):
        footprint = Footprint(model, replace(A, engine=EngineLayout(ep=ep)), GRPOConfig(), 128, "cuda")
        return footprint.working_memory - footprint.engine_communicators

    assert working_memory(128) < 2 * working_memory(8)
    # vLLM's two buffers are [tokens, 8, 2048] in bf16: for 8 x 2,048 tokens, and for one engine's 8,192.
    assert working_memory(8) - working_memory(1) == 2 * (16384 - 8192) * 8 * 2048 * 2


def test_the_footprint_has_the_published_parameter_count_and_cache_size(qwen3):
    size = Footprint(qwen3("1.7b"), A, GRPOConfig(), 1, "cuda")
    assert size.parameters == pytest.approx(1_720_574_976, rel=1e-4)
    assert size.kv_per_token == 112 * 1024


def test_nothing_moves_when_everything_fits(qwen3):
    roomy = plan(qwen3("1.7b"))
    assert roomy.savings == set()
    assert roomy.kv_cache_bytes >= (32 * 256 + 256 * 512) * 112 * 1024
    assert roomy.micro_batch_tokens >= 8192


def test_a_cache_that_holds_half_of_the_longest_samples_stays_unless_all_will_be_that_long(qwen3):
    model = qwen3("1.7b")
    twice_a = replace(A, prompts=64, samples=512)
    whole = 2 * (32 * 256 + 256 * 512) * 112 * 1024
    natural = plan(model, twice_a)
    assert natural.savings == set()
    assert whole / 2 < natural.kv_cache_bytes < whole
    assert natural.micro_batch_tokens > 8192
    for fixed in (plan(model, twice_a, rollout=RolloutConfig(ignore_eos=True)), plan(model, twice_a, gib=62)):
        assert SLEEP in fixed.savings
        assert fixed.kv_cache_bytes > 0.9 * whole


def test_fp8_weights_are_kept_only_in_spare_room_and_their_inputs_take_less(qwen3):
    fp8 = TrainConfig(products="fp8")
    assert plan(qwen3("1.7b"), train=fp8).keeps_fp8_weights
    assert not plan(qwen3("1.7b")).keeps_fp8_weights
    assert not plan(qwen3("8b"), train=fp8).keeps_fp8_weights
    sizes = {"micro_batch_tokens": 4352, "keep_logits": False}
    plain = plan(qwen3("1.7b"), train=TrainConfig(**sizes)).peak_bytes
    anew, kept = (
        plan(qwen3("1.7b"), train=replace(fp8, **sizes, keep_fp8_weights=keeps)).peak_bytes for keeps in (False, True)
    )
    assert kept - anew == pytest.approx(2 * 1.409e9, rel=1e-3)  # the published count without the embedding
    assert plain - anew == pytest.approx(4352 * 28 * (2048 + 6144), abs=2)


def test_logits_are_kept_only_in_spare_room_and_are_the_first_to_go(qwen3):
    model = qwen3("1.7b")
    assert plan(model).keeps_logits
    assert not any(each.keeps_logits for each in (plan(model, gib=45), plan(model, train=TrainConfig(recompute=True))))
    assert not plan(qwen3("1.7b", rank=8)).keeps_logits
    peaks = [plan(qwen3("1.7b"), train=TrainConfig(4352, keep_logits=keeps)).peak_bytes for keeps in (False, True)]
    assert peaks[1] - peaks[0] == pytest.approx(4352 * 151936 * 2)
    now = TrainConfig(6000, keep_logits=True)
    assert next_saving(now, TrainConfig(), 100, True)[0] == TrainConfig(6000, keep_logits=False)
    assert next_saving(now, TrainConfig(keep_logits=True), 100, True)[0] == TrainConfig(3000, keep_logits=True)


def test_savings_are_taken_cheapest_first(qwen3):
    assert plan(qwen3("1.7b"), gib=55).savings == {SLEEP}
    assert plan(qwen3("4b"), host=40).savings == {SLEEP, RELEASE_GRADS, RECOMPUTE}  # the optimizer takes 45 GiB
    assert plan(qwen3("4b"), dp=8).savings == {SLEEP}
    reference = ExtraModel("reference", qwen3("4b"), ParallelConfig(), None)
    with_reference = plan(qwen3("4b"), replace(A, extra_models=(reference,)), host=40)
    assert with_reference.savings == {SLEEP, RELEASE_GRADS, RECOMPUTE, offload_saving("reference")}
    assert OFFLOAD_OPTIMIZER in plan(qwen3("4b"), replace(A, new_tokens=30000)).savings


def test_a_long_limit_neither_fills_the_card_with_cache_nor_offloads_the_optimizer(qwen3):
    long = plan(qwen3("1.7b"), replace(A, new_tokens=8192))
    assert long.savings == {SLEEP, RELEASE_GRADS}
    staying = 1_720_574_976 * (2 + 12)  # weights, masters and moments
    assert 30 * GIB < long.kv_cache_bytes < 78 * GIB - staying - 6 * GIB


def test_the_optimizer_goes_to_the_host_where_it_must_or_where_that_beats_recomputing(qwen3):
    large = plan(qwen3("8b"), host=110)
    assert (large.savings, large.host_bytes) == ({SLEEP, OFFLOAD_OPTIMIZER}, pytest.approx(12 * 8_190_735_360, 1e-4))
    assert plan(qwen3("4b")).savings == {SLEEP, OFFLOAD_OPTIMIZER}  # a second for its journey, against 2.5
    rows = Workload(32, 32, 4096, 0, None)
    assert plan(qwen3("4b"), rows).savings == {OFFLOAD_OPTIMIZER}
    assert plan(qwen3("4b"), replace(rows, usual_share=0.1)).savings == {RECOMPUTE}  # few of them are that long
    assert plan(qwen3("4b"), updates_per_step=4).savings == {SLEEP, RELEASE_GRADS, RECOMPUTE}


def test_with_an_adapter_only_that_has_gradients_and_an_optimizer(qwen3):
    size = Footprint(qwen3("1.7b", rank=32), A, GRPOConfig(), 1, "cuda")
    assert (size.grads, size.optimizer) == (4 * 34_865_152, 12 * 34_865_152)  # as PEFT counts its parameters
    assert plan(qwen3("14b", rank=32), host=0).savings == {SLEEP}
    assert RECOMPUTE in plan(qwen3("32b", rank=32), host=0).savings
    with pytest.raises(UsageError, match=r"--lora\.rank"):
        plan(qwen3("14b"))


@pytest.mark.parametrize(
    ("workload", "measured"), [(A, 67.8), (Workload(16, 256, 1536, 256), 68.4), (replace(A, new_tokens=8192), 77.0)]
)
def test_the_estimate_is_near_the_peaks_that_the_benchmarks_measured(qwen3, workload, measured):
    estimate = plan(qwen3("1.7b"), workload, 78.6, rollout=RolloutConfig(ignore_eos=True)).peak_bytes
    assert estimate / GIB == pytest.approx(measured, rel=0.05)


def test_the_cache_is_not_sized_for_every_sample_reaching_a_long_limit(qwen3):
    sizes = [plan(qwen3("1.7b"), Workload(8, 64, 256, new), gib=2000).kv_cache_bytes for new in (1024, 32768)]
    short, long = (size / (64 * 112 * 1024) for size in sizes)  # tokens for each sample
    assert short > 1024
    assert 8192 < long < 16384


def test_a_streamed_generator_splits_the_experts_of_qwen3_235b(tmp_path):
    shape = {"model_type": "qwen3_moe", "num_hidden_layers": 94, "hidden_size": 4096, "num_attention_heads": 64}
    shape |= {"num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "moe_intermediate_size": 1536}
    (tmp_path / "config.json").write_text(json.dumps(shape))
    model = find_model(ModelConfig(str(tmp_path), dtype="bf16"))
    parallel = ParallelConfig(tp=4, pp=8, ep=16)
    workload = replace(A, engine=engine_layout(model, parallel, RolloutConfig(), 128))
    size = Footprint(model, workload, GRPOConfig(parallel=parallel), 128, "cuda")
    assert size.streamed == pytest.approx(2 * (227.1e9 / 16 + 7.95e9 / 4), rel=0.01)
    assert plan(model, workload, dp=128, parallel=parallel).kv_cache_bytes > GIB


def test_when_memory_runs_out_the_savings_come_cheapest_first_and_leave_set_options_alone():
    def savings(given, longest=100, trains=True):
        now = TrainConfig(given.micro_batch_tokens or 6000, recompute=bool(given.recompute))
        while True:
            saving = next_saving(now, given, longest, trains)
            if saving is None:
                return
            now = saving.config
            yield now.micro_batch_tokens, now.recompute

    assert [*savings(TrainConfig(), 1000)] == [(3000, False), (2048, False), (2048, True), (1024, True), (1000, True)]
    assert [*savings(TrainConfig(), 3500, trains=False)] == [(3500, False)]
    assert [*savings(TrainConfig(4096))] == [(4096, True)]
    assert [*savings(TrainConfig(4096, recompute=False))] == []


def test_options_that_are_set_stand(qwen3):
    chosen = plan(
        qwen3("1.7b"), memory=MemoryConfig(kv_cache_gib=24, sleep=True), train=TrainConfig(100, recompute=True)
    )
    assert (chosen.kv_cache_bytes, chosen.micro_batch_tokens) == (24 * GIB, 100)
    assert chosen.savings == {SLEEP, RECOMPUTE}


def test_what_cannot_fit_is_refused_with_the_arithmetic(qwen3):
    held = r"weights 7\.5, gradients 15\.0, optimizer 45\.0, .* but 40\.0 GiB are free"
    with pytest.raises(UsageError, match=held + r".* 45\.0 GiB of the host's .* but 30\.0 GiB are free.*--lora\.rank"):
        plan(qwen3("4b"), gib=40, host=30)
    with pytest.raises(UsageError, match=held + r"\. It fits with --memory\.offload-optimizer None; or with 2 GPUs"):
        plan(qwen3("4b"), gib=40, memory=MemoryConfig(offload_optimizer=False))
    with pytest.raises(UsageError, match=r"needs 45\.0 GiB of the host's memory .* --memory\.offload"):
        plan(qwen3("4b"), host=30, memory=MemoryConfig(offload_optimizer=True))
    with pytest.raises(UsageError, match=r"--memory\.kv-cache-gib 0\.01 cannot hold one sequence of 768 tokens"):
        plan(qwen3("4b"), memory=MemoryConfig(kv_cache_gib=0.01))
    with pytest.raises(UsageError, match=r"--memory\.kv-cache-gib 1e\+06 is more than the 78\.0 GiB"):
        plan(qwen3("4b"), memory=MemoryConfig(kv_cache_gib=1e6))


def test_a_cache_that_stays_awake_leaves_room_for_the_longest_sample(qwen3):
    """Half of the free room would be 18 GiB of cache, beside 20 GiB that a sample of 33,024 tokens trains in."""
    chosen = plan(qwen3("4b", rank=32), replace(A, new_tokens=32768), gib=40, memory=MemoryConfig(sleep=False))
    assert chosen.peak_bytes <= 40 * GIB
    assert 33024 * 144 * 1024 <= chosen.kv_cache_bytes < 13 * GIB


EITHER = st.sampled_from([None, None, True, False])


@given(
    size=st.sampled_from(["1.7b", "4b", "8b"]),
    rank=st.sampled_from([0, 32]),
    gib=st.integers(24, 160),
    new_tokens=st.sampled_from([512, 4096, 32768]),
    role=st.sampled_from([None, "critic", "teacher", "reference"]),
    dp=st.sampled_from([1, 8]),
    host=st.sampled_from([10, 1000]),
    memory=st.builds(MemoryConfig, sleep=EITHER, release_grads=EITHER, kv_cache_gib=st.sampled_from([None, None, 12])),
    train=st.builds(TrainConfig, st.sampled_from([None, None, 512, 65536]), recompute=EITHER, keep_logits=EITHER),
)
def test_no_accepted_plan_exceeds_the_memory(qwen3, size, rank, gib, new_tokens, role, dp, host, memory, train):
    extra_models = (ExtraModel(role, qwen3(size), ParallelConfig(), None, trains=role == "critic"),) if role else ()
    workload = replace(A, new_tokens=new_tokens, extra_models=extra_models)
    try:
        chosen = plan(qwen3(size, rank), workload, gib, dp, host, memory=memory, train=train)
    except UsageError as refusal:
        assert "It fits with" in str(refusal)
        return
    assert chosen.peak_bytes <= gib * GIB
    assert chosen.host_bytes <= host * GIB
    # Whatever is offloaded, the device holds the bf16 weights, and each layer's input for the longest sample.
    layers, hidden, *_ = SHAPES[size]
    assert chosen.peak_bytes > 2 * float(size[:-1]) * 1e9 + workload.longest * layers * hidden * 2


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_are_refused_only_with_sleep(qwen3, monkeypatch, variable):
    monkeypatch.setenv(variable, "max_split_size_mb:64, expandable_segments:True")
    assert SLEEP not in plan(qwen3("1.7b")).savings
    with pytest.raises(UsageError, match=variable):
        plan(qwen3("1.7b"), memory=MemoryConfig(sleep=True))


@pytest.mark.parametrize("config_class", [GRPOConfig, ValidationOnlyConfig])
def test_expandable_segments_are_refused_with_graphs_that_hold_an_all_reduce(qwen3, monkeypatch, config_class):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    model = qwen3("1.7b")
    split = replace(A, engine=EngineLayout(tp=2))
    config = config_class(parallel=ParallelConfig(2))
    with pytest.raises(UsageError, match=r"all-reduce .* --rollout\.no-cuda-graphs"):
        plan_memory(model, split, config, 2, "cuda", 78 * GIB)
    eager = replace(config, rollout=RolloutConfig(cuda_graphs=False))
    assert plan_memory(model, split, eager, 2, "cuda", 78 * GIB).kv_cache_bytes > GIB
