"""The vLLM engine on the trainer's weights, against Hugging Face and against the trainer."""

import numpy as np
import pytest
import torch

from spmd_rl.batch import Request, Sampling
from spmd_rl.config import OptimConfig, ParallelConfig
from spmd_rl.errors import RunError
from spmd_rl.system.distributed import join

from support import oracle, tiny
from support.ranks import on_ranks
from support.runs import new_generator, sample
from support.training import EverythingLoss, new_trainer

PROMPTS = [[1, 7, 8], [1, *range(10, 60)], [1, *range(10, 60)], [1, *range(10, 42), 9], [20]]
SAMPLINGS = [Sampling(), Sampling(0.5), Sampling(0.7, top_p=0.8), Sampling(top_k=2), Sampling(1.3, 0.9, 10)]
SAMPLINGS += [Sampling(3.0)]  # beyond what vLLM's own options take


def bytes_before_sharing(folder):
    from spmd_rl.generator import SharedWeights

    attach, seen = SharedWeights.attach, []

    def measuring(weights, model):
        seen.extend(
            sum(map(size, model.parameters())) for size in (lambda x: x.untyped_storage().nbytes(), lambda x: x.nbytes)
        )
        attach(weights, model)

    SharedWeights.attach = measuring
    with join() as mesh:
        new_generator(folder, new_trainer(folder, mesh), mesh)
        return seen


def test_the_engine_never_has_a_copy_of_its_own(checkpoint):
    ((allocated, whole),) = on_ranks(1, bytes_before_sharing, checkpoint("hybrid"))
    assert allocated < whole / 100


def logits_in_bf16(folder, tp):
    with join(ParallelConfig(tp)) as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh, dtype="bf16"), mesh, dtype="bf16")
        torch.manual_seed(0)
        hidden = torch.randn(3, generator.module.config.hidden_size).bfloat16()
        return hidden, generator.module.compute_logits(hidden)


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("llama", 2),
        *(
            pytest.param(name, 1, marks=pytest.mark.slow)
            for name in ("qwen3.5", "gemma3-vision", "gpt-oss", "glm", "hybrid")
        ),
    ],
)
def test_the_engines_logits_are_not_rounded_to_bf16(checkpoint, name, tp):
    head = oracle.load(checkpoint(name)).get_output_embeddings().weight.detach().bfloat16()
    for hidden, logits in on_ranks(tp, logits_in_bf16, checkpoint(name), tp):
        torch.testing.assert_close(logits, (hidden.double() @ head.double().T).float(), atol=1e-5, rtol=1e-5)


def sample_every_way(folder, tp):
    with join(ParallelConfig(tp)) as mesh:
        trainer = new_trainer(folder, mesh)
        generator = new_generator(folder, trainer, mesh)
        addresses = [
            sorted((tensor.untyped_storage().data_ptr(), tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
            for tensors in (generator.module.parameters(), trainer.weights().values())
        ]
        samples = [sample(generator, PROMPTS, sampling)[:2] for sampling in SAMPLINGS]
        return addresses, generator.shared_fraction(), [(*each, trainer.logprobs(each[0])) for each in samples]


@pytest.mark.parametrize(
    ("name", "tp"),
    [
        ("llama", 2),
        ("llama3", 1),
        ("llama-narrow", 1),
        ("llama-linear", 1),
        ("qwen2", 2),
        ("qwen3", 2),
        ("qwen3-yarn", 1),
    ],
)
def test_the_engine_reads_the_trainers_storage_and_samples_from_the_same_distribution(checkpoint, name, tp):
    results, model = on_ranks(tp, sample_every_way, checkpoint(name), tp), oracle.load(checkpoint(name))
    for (engines, trainers), fraction, samples in results:
        assert engines == trainers
        assert len(engines) == len(
            [n for n, _ in model.named_parameters() if not any(x in n for x in ("k_proj", "v_proj", "up_proj"))]
        )
        assert fraction == 1.0
        for (batch, sampled, trained), (_, peers, _) in zip(samples, results[0][2], strict=True):
            np.testing.assert_allclose(sampled, oracle.scores(model, batch)[0].detach(), atol=1e-4)
            np.testing.assert_allclose(sampled, trained, atol=1e-4)
            np.testing.assert_array_equal(sampled, peers)


def generate_update_generate(folder, out):
    with join() as mesh:
        trainer = new_trainer(folder, mesh, OptimConfig(lr=0.03))
        generator = new_generator(folder, trainer, mesh)
        before = sample(generator, PROMPTS, Sampling())
        trainer.forward_backward(before[0], EverythingLoss(before[0]))
        trainer.optim_step()
        trainer.save_hf(out)
        return sample(generator, PROMPTS, Sampling())


def test_no_cached_prefix_survives_an_update(checkpoint, tmp_path):
    ((batch, sampled, _),) = on_ranks(1, generate_update_generate, checkpoint("qwen3"), tmp_path)
    fresh, stale = (oracle.scores(oracle.load(folder), batch)[0].detach() for folder in (tmp_path, checkpoint("qwen3")))
    np.testing.assert_allclose(sampled, fresh, atol=1e-4)
    assert np.abs(sampled - stale.numpy()).mean() > 0.3


def sample_under_pressure(folder, prompts, kv_cache_bytes, prefill_tokens):
    from spmd_rl.generator.lean_decode import LeanScheduler
    from spmd_rl.plan import layout

    layout.PREFILL_TOKENS["cpu"] = prefill_tokens
    schedule, steps = LeanScheduler.schedule, []
    LeanScheduler.schedule = lambda *args: steps.append(schedule(*args)) or steps[-1]
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, [tiny.EOS, 9], kv_cache_bytes=kv_cache_bytes)
        abandoned = generator.generate([Request(np.array(p), 3 + i, i) for i, p in enumerate(prompts)], Sampling())
        next(abandoned)
        abandoned.close()
        before = len(steps)
        results = sample(generator, prompts, Sampling(), new_tokens=40)
        preempted = sum(len(step.preempted_req_ids) for step in steps)
        return *results, preempted, sum(step.total_num_scheduled_tokens for step in steps[before:])


def test_stopping_chunked_prefill_and_preemption_do_not_change_the_samples(checkpoint):
    folder, prompts = checkpoint("llama"), [[1, *range(10, 58)]] * 8 + [[1, *range(59, 20, -1)]] * 8
    ((batch, sampled, truncated, preempted, computed),) = on_ranks(
        1, sample_under_pressure, folder, prompts, 2**22, 2048
    )
    assert preempted == 0
    # Each prompt is prefilled once; its other samples redo only what lies past its last whole block of 16.
    # A sample that stops before its limit has one further step in flight by then.
    assert computed == 49 + 7 * 1 + 40 + 7 * 8 + batch.token_count - 16 + np.sum(batch.lengths < 40)
    assert 0 < sum(truncated) < 16
    for sequence, was_cut in zip(batch.sequences, truncated, strict=True):
        *body, last = sequence.tokens[sequence.trained]
        assert not {tiny.EOS, 9} & set(body)
        assert (last not in (tiny.EOS, 9) and len(body) == 39) if was_cut else last in (tiny.EOS, 9)
    np.testing.assert_allclose(sampled, oracle.scores(oracle.load(folder), batch)[0].detach(), atol=1e-4)

    ((cramped, sampled, _, preempted, _),) = on_ranks(1, sample_under_pressure, folder, prompts, 12 * 16 * 1024, 24)
    assert preempted > 0
    assert [s.tokens.tolist() for s in cramped.sequences] == [s.tokens.tolist() for s in batch.sequences]
    np.testing.assert_allclose(sampled, oracle.scores(oracle.load(folder), cramped)[0].detach(), atol=1e-4)


def share_badly(folder, fault):
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def transpose(_, layer):
        layer.weight.data = layer.weight.data.T.contiguous().T
        layer.cpu_linear = torch.nn.functional.linear

    with join() as mesh:
        trainer = new_trainer(folder, mesh)
        if fault == "rearranged":
            UnquantizedLinearMethod.process_weights_after_loading = transpose
        else:
            weights = trainer.weights()
            del weights["decoder.final_layernorm.weight"]
            trainer.weights = lambda: weights
        new_generator(folder, trainer, mesh)


@pytest.mark.parametrize(
    ("fault", "named"), [("rearranged", "rearranged 8 weights.*mlp.down_proj"), ("unbound", "model.norm.weight")]
)
def test_a_weight_that_is_not_shared_is_an_error_that_names_it(checkpoint, fault, named):
    with pytest.raises(RunError, match=named):
        on_ranks(1, share_badly, checkpoint("llama"), fault)
