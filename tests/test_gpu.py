"""The GPU's own paths: fused kernels, flash attention, CUDA graphs, sleep and offloading."""

import numpy as np
import pytest
import torch

from spmd_rl.batch import Sampling
from spmd_rl.config import OptimConfig
from spmd_rl.distributed import join
from spmd_rl.errors import RunError
from spmd_rl.logprobs import Head, token_logprobs

from support import oracle, runs, tiny
from support.ranks import on_gpu
from support.training import EverythingLoss, actual, expected, mixed_batch, new_trainer

pytestmark = pytest.mark.gpu
GIB = 2**30


def train_without_waiting(folder, dtype, batches):
    """The first batch under several settings, and the graphs that the later batches still had to compile."""
    from spmd_rl.trainer.forward import Forward

    def forbidding_syncs(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return forward(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def graphs():
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    with join() as mesh:
        settings = [{}, {"share_prompts": False}, {"recompute": True, "logprob_chunk_tokens": 100}]
        trainers = [new_trainer(folder, mesh, dtype=dtype, micro_batch_tokens=400, **each) for each in settings]
        results = [actual(trainer, batches[0], mesh.device) for trainer in trainers]
        forward, Forward.__call__, compiled = Forward.__call__, forbidding_syncs, graphs()
        for trainer, batch in zip(trainers, batches[1:], strict=True):
            actual(trainer, batch, mesh.device)
        return results, graphs() - compiled


# bf16 keeps 8 bits, and these models' large weights amplify its rounding; fp32 checks the same kernels exactly.
@pytest.mark.parametrize(("name", "dtype", "tolerance"), [("qwen3-bf16", "bf16", 5e-2), ("qwen2", "fp32", 1e-4)])
def test_training_matches_hugging_face_with_no_host_sync_and_no_recompilation(checkpoint, name, dtype, tolerance):
    batches = [mixed_batch(Sampling(0.7), seed, stretch) for seed, stretch in enumerate([9, 5, 7, 11])]
    results, recompiled = on_gpu(train_without_waiting, checkpoint(name), dtype, batches)
    logprobs, _, gradients = expected(checkpoint(name), batches[0])
    for result in results:
        print((result[0] - logprobs).abs().mean(), max(oracle.relative_errors(result[2], gradients).values()))
        assert (result[0] - logprobs).abs().mean() < tolerance
        oracle.assert_same_gradients(result[2], gradients, tolerance)
    assert recompiled == 0


def head_at_full_size(tokens, vocab_size, sampling):
    torch.manual_seed(0)
    hidden = torch.randn(tokens, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = torch.nn.Parameter(0.08 * torch.randn(vocab_size, 2048, device="cuda", dtype=torch.bfloat16))
    head = Head(weight, vocab_size, 2048, grad_buffer=torch.zeros_like(weight, dtype=torch.float32))
    logits = (hidden[:2048] @ weight.T)[:64].detach().float()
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
    # bf16 logits tie. We keep all that tie with the last one kept, where Hugging Face keeps some.
    kept = oracle.log_distribution(logits, logits.argmax(1), sampling).isfinite()
    kept = logits >= logits.masked_fill(~kept, torch.inf).amin(1, keepdim=True)
    wanted = (logits / 0.7).masked_fill(~kept, -torch.inf).log_softmax(1).amax(1)
    torch.testing.assert_close(logprobs, wanted, atol=1e-4, rtol=0)
    assert extra < 4 * GIB


def sleep_cycles(folder):
    prompts, greedy = [[1, *range(10, 60)], [1, 7, 8]] * 4, Sampling(temperature=0)
    with join() as mesh:
        trainer = new_trainer(folder, mesh, OptimConfig(lr=0.01))
        generator = runs.new_generator(folder, trainer, mesh, [tiny.EOS], sleep=True, kv_cache_bytes=2**24)
        outputs, gaps = [], []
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
        graphs = generator._core.model_executor.driver_worker.model_runner.cudagraph_manager.graphs
        return outputs, gaps, moved, len(graphs), generator.shared_fraction()


def test_cuda_graphs_follow_the_weights_through_sleeps_and_updates(checkpoint):
    outputs, gaps, moved, graphs, fraction = on_gpu(sleep_cycles, checkpoint("qwen3-bf16"))
    print(gaps, moved)
    assert graphs > 0
    assert fraction == 1.0
    assert all(output == outputs[0] for output in outputs)
    assert max(gaps) < 0.04
    assert moved > 0.5


def decode_groups(folder):
    from spmd_rl.compat import vllm_shared_prefix_decode as decode

    decode.WORTHWHILE_TOKENS, split_cache, splits = 0, decode.split_cache, []
    decode.split_cache = lambda *args: splits.append(1) or split_cache(*args)
    rng = np.random.default_rng(0)
    sizes = {100: 40, 96: 8, 70: 1, 50: 8, 33: 3, 5: 4}  # prompt length: samples. All begin with the same block.
    prompts = [p for n, size in sizes.items() for p in [[*range(5, 21), *rng.integers(5, 61, 84)][:n]] * size]
    with join() as mesh:
        generator = runs.new_generator(
            folder, new_trainer(folder, mesh), mesh, [2, 9], kv_cache_bytes=2**27, samples=64
        )
        return *runs.sample(generator, prompts, Sampling(), 40)[:2], len(splits)


def test_decoding_with_shared_prefixes_matches_hugging_face_as_groups_thin_out(checkpoint):
    batch, logprobs, splits = on_gpu(decode_groups, checkpoint("qwen3-wide-heads"))
    gaps = np.abs(logprobs - oracle.scores(oracle.load(checkpoint("qwen3-wide-heads")), batch)[0].detach().numpy())
    print(gaps.mean(), gaps.max())
    assert splits > 0
    assert gaps.mean() < 0.02
    assert gaps.max() < 0.15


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
        on_gpu(wake_without_room, runs.flags(checkpoint("llama"), tmp_path, *more))
