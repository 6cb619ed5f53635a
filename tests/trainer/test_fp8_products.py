"""`--train.products fp8` against a Hugging Face model whose projections round their factors."""

import pytest
import torch

import spmd_rl
from spmd_rl.config import OptimConfig, ParallelConfig
from spmd_rl.errors import UsageError
from spmd_rl.system.distributed import join

from support import oracle, rounding, runs, tiny
from support.ranks import on_gpus, on_ranks
from support.training import actual, expected, mixed_batch, new_trainer

FP8 = {"products": "fp8"}
SLOW = pytest.mark.slow


class RoundedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(rounding.fp8_by_row(inputs), rounding.fp8_by_row(weight))
        return rounding.fp8_by_row(inputs) @ rounding.fp8_by_row(weight).T

    @staticmethod
    def backward(ctx, d_output):
        inputs, weight = ctx.saved_tensors
        d_output = rounding.fp8_by_row(d_output)
        return d_output @ weight, d_output.flatten(0, -2).T @ inputs.flatten(0, -2)


def rounded_model(folder):
    model = oracle.load(folder)
    for name, module in model.named_modules():
        if not name.endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            continue
        module.register_forward_hook(
            lambda module, args, _: (
                RoundedLinear.apply(args[0], module.weight) + (0 if module.bias is None else module.bias)
            )
        )
    return model


def results(folder, layout, settings):
    with join(ParallelConfig(**layout)) as mesh:
        return [actual(new_trainer(folder, mesh, **each), mixed_batch(), mesh.device) for each in settings]


def distance(found, wanted):
    return (
        sum((found[name] - each).square().sum() for name, each in wanted.items())
        / sum(each.square().sum() for each in wanted.values())
    ).sqrt()


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("qwen2", 1, {}),
        pytest.param("qwen3.5", 1, {}, marks=SLOW),
        *(pytest.param("qwen2", 2, each, marks=SLOW) for each in ({"tp": 2}, {"tp": 2, "sp": True}, {"pp": 2}, {})),
    ],
)
def test_logprobs_and_gradients_are_those_of_the_rounded_factors(checkpoint, name, ranks, layout):
    """A value that lies between two codes may fall either way, which then moves others. So the typical token counts."""
    folder = checkpoint(name)
    logprobs, _, gradients = expected(rounded_model(folder), mixed_batch())
    plain_logprobs, _, plain_gradients = expected(folder, mixed_batch())
    apart = FP8 | {"share_prompts": False}  # or a prompt's gradients would be summed before they are rounded
    settings = [apart, apart | {"keep_fp8_weights": True, "recompute": True}]
    first, second = on_ranks(ranks, results, folder, layout, settings)[0]
    assert (first[0] - logprobs).abs().median() < 1e-4 < 1e-2 < (first[0] - plain_logprobs).abs().median()
    assert distance(first[2], gradients) < distance(plain_gradients, gradients) / 4
    torch.testing.assert_close((second[0], second[2]), (first[0], first[2]), atol=1e-6, rtol=0)


@SLOW
@pytest.mark.parametrize("name", ["hybrid", "glm", "gemma3", "gpt-oss"])
def test_each_kind_of_layer_stays_near_its_plain_results(checkpoint, name):
    ((plain, rounded),) = on_ranks(1, results, checkpoint(name), {}, [{}, FP8])
    assert 0 < (rounded[0] - plain[0]).abs().mean() < 0.2
    assert distance(rounded[2], plain[2]) < 0.5


@pytest.mark.gpu
def test_on_a_gpu_it_lies_as_near_to_fp32_as_the_definition_does(checkpoint):
    folder = checkpoint("qwen3-wide-heads")
    logprobs, _, gradients = expected(folder, mixed_batch())
    rounded_logprobs, _, rounded_gradients = expected(rounded_model(folder), mixed_batch())
    for found, _, found_gradients in on_gpus(1, results, folder, {}, [FP8, FP8 | {"keep_fp8_weights": True}])[0]:
        assert 0.5 < (found - logprobs).abs().mean() / (rounded_logprobs - logprobs).abs().mean() < 1.5
        assert distance(found_gradients, gradients) < 1.5 * distance(rounded_gradients, gradients)


def logprobs_after_an_update(folder):
    with join() as mesh:
        found = []
        for keeps in (False, True):
            trainer = new_trainer(folder, mesh, OptimConfig(lr=1e-2), **FP8, keep_fp8_weights=keeps)
            before, _, _ = actual(trainer, mixed_batch())
            found.append(trainer.logprobs(mixed_batch()))
        return before, *found


def test_kept_weights_follow_an_update(checkpoint):
    ((before, rounded_anew, kept),) = on_ranks(1, logprobs_after_an_update, checkpoint("qwen2"))
    assert torch.equal(kept, rounded_anew)
    assert not torch.allclose(kept, before, atol=0.1)


@SLOW
def test_the_reference_rounds_as_the_policy_does_and_the_generator_does_not(checkpoint, tmp_path):
    more = ["--train.products", "fp8", "--loss.kl-coef", 0.1, "--steps", 2, "--mismatch.stop", "None"]
    on_ranks(1, runs.train, runs.flags(checkpoint("qwen2"), tmp_path, *more))
    first, second = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert abs(first["kl"]) < 1e-6 < second["kl"]
    assert 1.001 < first["mismatch/mult_prob_error"] < 1.3


@pytest.mark.parametrize("other", ["--lora.rank 4", "--quant.format fp8", "--model.dtype fp16"])
def test_what_cannot_go_with_it_is_refused_by_name(checkpoint, tmp_path, other):
    flags = runs.flags(checkpoint("qwen2"), tmp_path, "--train.products", "fp8", "--dry-run", *other.split())
    with pytest.raises(UsageError, match=f"--train.products fp8.*{other.split()[0]}"):
        spmd_rl.GRPO.train(spmd_rl.GRPO.options(flags))
