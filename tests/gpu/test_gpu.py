"""The GPU's own paths: fused kernels, flash attention, CUDA graphs, sleep, offloading, experts and checkpoints."""

import functools
import json
import re
import signal

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from spmd_rl.batch import Batch, Sampling, Sequence
from spmd_rl.config import OptimConfig
from spmd_rl.errors import RunError
from spmd_rl.plan.fast_paths import FastPath
from spmd_rl.system.distributed import join
from spmd_rl.trainer.logprobs import Head, token_logprobs

from support import oracle, runs, tiny
from support.fast_paths import watch_paths
from support.ranks import on_gpu
from support.training import EverythingLoss, actual, expected, mixed_batch, new_trainer

pytestmark = pytest.mark.gpu
GIB = 2**30


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]  # noqa: SLF001


def train_without_waiting(folder, dtype, batches):
    """The first batch under several settings, and the graphs that the later batches still had to compile."""
    from spmd_rl.trainer.megatron.forward import Forward

    def forbidding_syncs(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return forward(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with join() as mesh:
        settings = [{}, {"share_prompts": False}, {"recompute": True, "logprob_chunk_tokens": 100}]
        trainers = [new_trainer(folder, mesh, dtype=dtype, micro_batch_tokens=400, **each) for each in settings]
        results = [actual(trainer, batches[0], mesh.device) for trainer in trainers]
        forward, Forward.__call__, compiled = Forward.__call__, forbidding_syncs, graphs()
        for trainer, batch in zip(trainers, batches[1:], strict=True):
            actual(trainer, batch, mesh.device)
        return results, graphs() - compiled


# bf16 keeps 8 bits, and these models' large weights amplify its rounding; fp32 checks the same kernels exactly.
@pytest.mark.usefixtures("exact_triton")
@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [("qwen3-bf16", "bf16", 5e-2), ("qwen2", "fp32", 1e-4), ("hybrid-dense", "fp32", 1e-4)],
)
def test_training_matches_hugging_face_with_no_host_sync_and_no_recompilation(checkpoint, name, dtype, tolerance):
    batches = [mixed_batch(Sampling(0.7), seed, stretch) for seed, stretch in enumerate([9, 5, 7, 11])]
    results, recompiled = on_gpu(train_without_waiting, checkpoint(name), dtype, batches)
    logprobs, _, gradients = expected(checkpoint(name), batches[0])
    for result in results:
        print((result[0] - logprobs).abs().mean(), max(oracle.relative_errors(result[2], gradients).values()))
        assert (result[0] - logprobs).abs().mean() < tolerance
        oracle.assert_same_gradients(result[2], gradients, tolerance)
    assert recompiled == 0


def compilations_by_length(folder, lengths):
    """For each length, the Triton kernels that it compiled, and its number of torch.compile's graphs."""
    import triton

    kernels = []
    triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: kernels.append(fn.name)

    def train(length):
        kernels.clear()
        before = graphs()
        actual(trainer, Batch((Sequence.of([1], np.arange(length) % 61),)), mesh.device)
        return sorted(kernels), graphs() - before

    with join() as mesh:
        trainer = new_trainer(folder, mesh, dtype="bf16", micro_batch_tokens=max(lengths))
        return [train(length) for length in lengths]


@pytest.mark.parametrize(("name", "uses_torch_compile"), [("qwen3-wide-heads", False), ("gemma3", True)])
def test_the_first_length_compiles_the_kernels_for_all_others(checkpoint, name, uses_torch_compile):
    first, *later = on_gpu(compilations_by_length, checkpoint(name), [8000, 7000, 16000, 4000, 2000, 100])
    assert first[0]
    assert (first[1] > 0) == uses_torch_compile
    assert later == [([], 0)] * 5


def head_at_full_size(tokens, vocab_size, sampling):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.nn.Parameter(0.08 * torch.randn(vocab_size, 2048, device="cuda", dtype=torch.bfloat16))
    head = Head(weight, vocab_size, 2048, grad_buffer=torch.zeros_like(weight, dtype=torch.float32))
    logits = torch.mm(hidden[:2048].detach(), weight.detach().T, out_dtype=torch.float32)[:64]
    ids = torch.randint(vocab_size, (tokens, 1), device="cuda")
    ids[:64, 0] = logits.argmax(1)
    torch.cuda.reset_peak_memory_stats()
    logprobs, _ = token_logprobs(hidden, head, ids, sampling)
    logprobs.sum().backward()
    extra = torch.cuda.max_memory_allocated() - weight.nbytes - head.grad_buffer.nbytes
    return logits.cpu(), logprobs[:64, 0].detach().cpu(), extra


def test_the_head_filters_a_real_vocabulary_and_never_holds_all_logits():
    sampling = Sampling(0.7, 0.9, 50)
    logits, logprobs, extra = on_gpu(head_at_full_size, 32768, 151936, sampling)
    print(f"the head took {extra / GIB:.2f} GiB")
    wanted = oracle.log_distribution(logits, logits.argmax(1), sampling).amax(1)
    torch.testing.assert_close(logprobs, wanted, atol=1e-4, rtol=0)
    assert extra < 4 * GIB


def sleep_cycles(folder):
    prompts, greedy = [[1, *range(10, 60)], [1, 7, 8]] * 4, Sampling(temperature=0)
    with join() as mesh:
        trainer = new_trainer(folder, mesh, OptimConfig(lr=0.01))
        generator = runs.new_generator(folder, trainer, mesh, [tiny.EOS], sleep=True, kv_cache_bytes=2**24)
        outputs, gaps, replayed, replay = [], [], [], torch.cuda.CUDAGraph.replay
        torch.cuda.CUDAGraph.replay = lambda graph: replayed.append(replay(graph))
        for _ in range(4):
            outputs.append([s.tokens.tolist() for s in runs.sample(generator, prompts, greedy)[0].sequences])
            generator.sleep()
            generator.wake()
        first, first_logprobs, _ = runs.sample(generator, prompts, Sampling(), 40)
        for seed in range(3):
            generator.sleep()
            trainer.forward_backward(first, EverythingLoss(first, mesh.device))
            trainer.optim_step()
            generator.wake()
            batch, logprobs, _ = runs.sample(generator, prompts, Sampling(), 40, seed)
            gaps.append(np.abs(trainer.logprobs(batch).cpu().numpy() - logprobs).mean())
        moved = np.abs(trainer.logprobs(first).cpu().numpy() - first_logprobs).mean()
        return outputs, gaps, moved, len(replayed), generator.shared_fraction()


def test_cuda_graphs_follow_the_weights_through_sleeps_and_updates(checkpoint):
    outputs, gaps, moved, replayed, fraction = on_gpu(sleep_cycles, checkpoint("qwen3-bf16"))
    print(gaps, moved)
    assert replayed > 0
    assert fraction == 1.0
    assert all(output == outputs[0] for output in outputs)
    assert max(gaps) < 0.04
    assert moved > 0.5


def decode_groups(folder, kv_dtype):
    from spmd_rl.generator import attention, decode_pass
    from spmd_rl.kernels import vector_products

    called, rng = set(), np.random.default_rng(0)
    for module, name in (
        (attention, "find_spans"),
        (decode_pass, "add_and_normalize"),
        (vector_products, "project"),
    ):
        setattr(module, name, functools.partial(noting, called, getattr(module, name)))
    sizes = {100: 40, 96: 8, 70: 1, 50: 8, 33: 3, 5: 4}  # prompt length: samples. All begin with the same block.
    prompts = [p for n, size in sizes.items() for p in [[*range(5, 21), *rng.integers(5, 61, 84)][:n]] * size]
    with join() as mesh:
        options = {"kv_cache_bytes": 2**27, "samples": 64, "kv_dtype": kv_dtype, "sleep": True}
        generator = runs.new_generator(folder, new_trainer(folder, mesh), mesh, [2, 9], **options)
        generator.sleep()
        generator.wake()
        drawn = [runs.sample(generator, each, Sampling(), 40) for each in (prompts, prompts[:1], prompts[-1:])]
        batches, logprobs, _ = zip(*drawn, strict=True)
        return sum(batches[1:], batches[0]), np.concatenate(logprobs), called


def noting(called, function, *args, **kwargs):
    called.add(function.__name__)
    return function(*args, **kwargs)


# FP8 keeps 4 bits where bf16 keeps 8, but only of the keys and values.
@pytest.mark.parametrize(
    ("kv_dtype", "mean", "worst"), [("model", 0.02, 0.15), ("int8", 0.04, 0.3), ("fp8", 0.16, 1.2)]
)
def test_decoding_with_shared_prefixes_matches_hugging_face_as_groups_thin_out(checkpoint, kv_dtype, mean, worst):
    batch, logprobs, called = on_gpu(decode_groups, checkpoint("qwen3-wide-heads"), kv_dtype)
    gaps = np.abs(logprobs - oracle.scores(oracle.load(checkpoint("qwen3-wide-heads")), batch)[0].detach().numpy())
    print(gaps.mean(), gaps.max())
    assert called == {"find_spans", "add_and_normalize", "project"}
    assert gaps.mean() < mean
    assert gaps.max() < worst


def train_watching_paths(flags):
    used = watch_paths()
    runs.train(flags)
    return used


@pytest.mark.parametrize(
    ("options", "missing"),
    [
        ([], []),
        (["--lora.rank", 4, "--rollout.no-cuda-graphs"], ["DECODE_GRAPHS", "STRIDES", "PROMPT_GRAPHS"]),
    ],
)
def test_the_fast_paths_that_a_run_prints_are_the_ones_in_effect(checkpoint, tmp_path, options, missing):
    used = on_gpu(train_watching_paths, runs.flags(checkpoint("qwen3-bf16"), tmp_path, "--steps", 1, *options))
    log = (tmp_path / "run" / "logs" / "rank0.log").read_text()
    (printed,) = set(re.findall(r"\bfast {6}(.*)", log))
    assert set(printed.split(", ")) == {path.value for path in used}
    for_other_families = ["GENERATOR_NORMS", "DELTA_STEP"]
    assert used == set(FastPath) - {FastPath[name] for name in missing + for_other_families}


def train_watching_compilations(flags):
    """For each kernel of ours or of the runner: its file, and whether a launch had to wait for all its compilation."""
    import triton

    compiled = []

    def note(fn, is_manual_warmup, **_):
        if fn.module.startswith(("spmd_rl.", "vllm.v1.worker.gpu.")):
            compiled.append((fn.module.rpartition(".")[2], not is_manual_warmup))

    triton.knobs.runtime.jit_cache_hook = note
    runs.train(flags)
    return compiled


def test_a_runs_kernels_are_compiled_ahead_of_their_launch(checkpoint, tmp_path):
    compiled = on_gpu(train_watching_compilations, runs.flags(checkpoint("qwen3-bf16"), tmp_path, "--steps", 1))
    ahead = {file for file, has_waited in compiled if not has_waited}
    assert ahead >= {"packed_attention", "paged_attention", "narrow_products", "vector_products", "softmax", "norm"}
    assert ahead >= {"one_pass_sampler", "input_batch", "block_table", "buffer_utils"}
    assert {file for file, has_waited in compiled if has_waited} <= {"heads"}  # for vLLM's trial pass and for prompts


def test_a_run_with_every_memory_measure_keeps_the_two_sides_together(checkpoint, tmp_path):
    measures = ["sleep", "release-grads", "offload-optimizer", "offload-reference"]
    more = [x for name in measures for x in (f"--memory.{name}", "True")]
    more += ["--train.recompute", "True", "--loss.kl-coef", 0.01, "--updates-per-step", 2, "--optim.lr", 2e-3]
    more += ["--rollout.temperature", 0.7, "--rollout.top-p", 0.9, "--rollout.prompts-per-step", 8, "--steps", 8]
    more += ["--data.val", tmp_path / "train.jsonl", "--val.every", 4, "--val.samples-per-prompt", 8]
    on_gpu(runs.train, runs.flags(checkpoint("llama"), tmp_path, *more))
    start, *steps = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    print(steps[-1])
    assert max(step["mismatch/mult_prob_error"] for step in steps) < 1.05
    assert steps[-1]["kl"] > 0.1
    assert steps[-1]["val/reward"] > start["val/reward"] + 0.1
    assert steps[0]["memory/gpu_peak_gib"] > 0
    assert oracle.load(tmp_path / "run" / "hf").config.vocab_size == 61


def test_samples_that_are_cut_off_within_graphs_go_on_with_their_own_logprobs(checkpoint, tmp_path):
    more = "--rollout.max-lag", 2, "--rollout.prompts-per-step", 8, "--rollout.max-new-tokens", 120, "--optim.lr", 0
    on_gpu(runs.train, runs.flags(checkpoint("llama"), tmp_path, *more, "--steps", 4, "--memory.sleep", True))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert max(line["lag/max"] for line in lines) >= 1
    assert max(line["mismatch/mult_prob_error"] for line in lines) < 1.05
    assert max(line["importance_clip_fraction"] for line in lines) == 0  # which the older tokens are part of


def wake_without_room(flags):
    from spmd_rl.generator import Generator

    wake, hoard = Generator.wake, []

    def wake_after_hoarding(generator):
        hoard.append(torch.empty(torch.cuda.mem_get_info()[0] - 3 * GIB, dtype=torch.uint8, device="cuda"))
        wake(generator)

    Generator.wake = wake_after_hoarding
    runs.train(flags)


def test_too_little_memory_to_wake_names_the_flag(checkpoint, tmp_path):
    more = "--memory.sleep", "True", "--memory.kv-cache-gib", 4, "--rollout.no-cuda-graphs"
    with pytest.raises(RunError, match=r"out of memory while waking.*--memory\.kv-cache-gib"):
        on_gpu(wake_without_room, runs.flags(checkpoint("llama"), tmp_path, *more), alone=True)


def run_experts(folder, batch):
    """The whole model in fp32, and one layer's bf16 experts alone, where no rounding can change a token's route."""
    from spmd_rl.trainer.megatron.experts import GroupedExperts

    with join() as mesh:
        whole = actual(new_trainer(folder, mesh, dtype="fp32"), batch, mesh.device)
        trainer = new_trainer(folder, mesh, dtype="bf16")
        called = []
        with register_module_forward_pre_hook(lambda module, _: called.append(module)):
            trainer.logprobs(batch)
        experts = next(each for each in called if isinstance(each, GroupedExperts))
        rows = torch.randn(sum(EXPERT_ROWS), 64, device=mesh.device).bfloat16().requires_grad_()
        shares = torch.rand(len(rows), device=mesh.device, requires_grad=True)
        inputs = rows, shares, experts.linear_fc1.weight, experts.linear_fc2.weight
        output = experts(rows, torch.tensor(EXPERT_ROWS), shares)[0]
        results = output, *torch.autograd.grad(output.float().square().sum(), inputs)
        return whole, *([x.detach().float().cpu() for x in each] for each in (inputs, results))


EXPERT_ROWS = [3, 0, 130, 1, 0, 17, 64, 0]


def test_grouped_experts_match_hugging_face_and_a_plain_loop_also_where_an_expert_gets_no_token(checkpoint):
    (logprobs, _, gradients), inputs, results = on_gpu(run_experts, checkpoint("moe"), mixed_batch())
    wanted = expected(checkpoint("moe"), mixed_batch())
    torch.testing.assert_close(logprobs, wanted[0], atol=1e-4, rtol=0)
    oracle.assert_same_gradients(gradients, wanted[2])

    rows, shares, first, second = (x.requires_grad_() for x in inputs)
    gate, up = torch.cat([x @ weight.T for x, weight in zip(rows.split(EXPERT_ROWS), first, strict=True)]).chunk(2, 1)
    hidden = (torch.nn.functional.silu(gate) * up * shares[:, None]).split(EXPERT_ROWS)
    output = torch.cat([x @ weight.T for x, weight in zip(hidden, second, strict=True)])
    plain = output, *torch.autograd.grad(output.square().sum(), inputs)
    oracle.assert_same_gradients(dict(enumerate(results)), dict(enumerate(plain)), 2e-2)
    assert not results[3][1].any()


def test_a_bf16_run_that_is_killed_within_a_save_resumes_from_the_one_before(checkpoint, tmp_path):
    more = "--steps", 4, "--checkpoint.every", 2, "--optim.lr", 3e-3, "--rollout.no-cuda-graphs"
    flags, folder = runs.flags(checkpoint("moe-bf16"), tmp_path, *more), tmp_path / "run"
    with pytest.raises(AssertionError, match="died with status -9"):
        on_gpu(runs.train_until, flags, "open */step-000004.partial/checkpoint.json* w", signal.SIGKILL)
    lost_lines, lost_samples = (tiny.read_lines(folder / f"{name}.jsonl") for name in ("metrics", "samples"))

    on_gpu(runs.train, flags)
    lines, samples = (tiny.read_lines(folder / f"{name}.jsonl") for name in ("metrics", "samples"))
    print([(line["grad_norm"], line["mismatch/kl"]) for line in lost_lines + lines[2:]])
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert lines[:2] == lost_lines[:2]
    assert samples[:24] == lost_samples[:24]  # those of step 3 were drawn again, from the restored weights
    assert lines[2]["grad_norm"] == pytest.approx(lost_lines[2]["grad_norm"], rel=0.05)
    assert json.loads((folder / "checkpoints/step-000004/state/counts.json").read_text())["adam_steps"] == 4


def train_spoiling_the_engines_weights(flags):
    """For each sleep: whether it gave up all of the engine's weights. vLLM may keep a copy, which is spoilt first."""
    from vllm.device_allocator.cumem import CuMemAllocator

    from spmd_rl.generator import Generator

    sleep, dropped = Generator.sleep, []

    def sleep_and_look(generator):
        for parameter in generator.module.parameters():
            parameter.data.fill_(torch.nan)
        sleep(generator)
        pool = CuMemAllocator.get_instance().pointer_to_data
        gone = [range(start, start + x.handle[1]) for start, x in pool.items() if x.is_asleep]
        dropped.append(all(any(p.data_ptr() in each for each in gone) for p in generator.module.parameters()))

    Generator.sleep = sleep_and_look
    runs.train(flags)
    return dropped


def test_streamed_weights_keep_the_two_sides_together_through_sleeps_that_drop_them(checkpoint, tmp_path):
    more = "--rollout.weights", "streamed", "--steps", 4, "--loss.kl-coef", 1e-3, "--optim.lr", 3e-3
    more += "--rollout.prompts-per-step", 8, "--memory.kv-cache-gib", 1
    dropped = on_gpu(train_spoiling_the_engines_weights, runs.flags(checkpoint("llama"), tmp_path, *more))
    lines = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    print([line["mismatch/mult_prob_error"] for line in lines], lines[-1]["kl"])
    assert dropped == [True] * 5
    assert all(line["mismatch/mult_prob_error"] < 1.05 and line["weights/shared_fraction"] == 0 for line in lines)
    assert lines[-1]["kl"] > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_the_quick_start_learns_in_bf16_within_ten_steps(tmp_path, seed):
    precise = "--val.samples-per-prompt", 32  # with the recipe's 2, the standard error is 0.045
    on_gpu(runs.train, ["--recipe", "quickstart", "--seed", seed, "--output-dir", tmp_path, *precise])
    start, *_, end = tiny.read_lines(tmp_path / "metrics.jsonl")
    print(start["val/reward"], end["val/reward"])
    assert json.loads((tmp_path / "hf" / "config.json").read_text())["dtype"] == "bfloat16"
    assert end["step"] == 10
    assert end["val/reward"] >= 0.8
