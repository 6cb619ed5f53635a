"""The patches by themselves. Every test of the trainer and the generator also runs through them."""

import gc
import importlib.util
import inspect
import os
import subprocess
import sys
import tomllib
import weakref
from importlib.metadata import PackageNotFoundError
from types import SimpleNamespace

import pytest
import torch

from spmd_rl.batch import Sampling
from spmd_rl.compat import versions
from spmd_rl.compat.cpu import vllm_platform, vllm_runner
from spmd_rl.compat.vllm import expert_products, narrow_routers, sleep_beside_others, sleep_drops_copies
from spmd_rl.compat.vllm.engine_groups import rank_within_group
from spmd_rl.errors import UsageError
from spmd_rl.kernels.plain import LowRank
from spmd_rl.system.distributed import join

from support import ROOT
from support.ranks import on_ranks
from support.runs import new_generator, sample
from support.training import EverythingLoss, mixed_batch, new_trainer


def test_the_patched_versions_are_the_pinned_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    pins = project["project"]["dependencies"] + project["dependency-groups"]["bridge"]
    assert {f"{name}=={version}" for name, version in versions.PATCHED.items()} <= set(pins)


def test_a_missing_bridge_or_another_vllm_is_answered_with_the_command(monkeypatch):
    def version(package):
        if package == "vllm":
            return "0.27.0"
        raise PackageNotFoundError

    monkeypatch.setattr(versions, "version", version)
    with pytest.raises(UsageError, match=r"is not installed; run `pip install --no-deps megatron-bridge==0\.8\.0`"):
        versions.require("megatron-bridge")
    with pytest.raises(UsageError, match=r"is at version 0\.27\.0; run `pip install vllm==0\.36\.0`"):
        versions.require("vllm")


def after_import():
    import spmd_rl.trainer  # noqa: F401, I001
    from megatron.bridge import AutoBridge, __version__
    from megatron.core.tensor_parallel import layers

    with torch.device("meta"):
        on_meta = torch.zeros(1).device.type
    total, inputs = torch.full((1, 1), 1024.0), torch.tensor([[[1.0]], [[2**-9]]]).bfloat16()
    layers.fused_weight_gradient_mlp_cuda.wgrad_gemm_accum_fp32(inputs, torch.ones_like(inputs), total)
    return {
        "version": __version__.partition("+")[0],
        "has_families": "Qwen3ForCausalLM" in AutoBridge.list_supported_models(),
        "lora": "megatron.bridge.peft.lora_layers" in sys.modules,
        "te": "transformer_engine" in sys.modules,
        "devices": (torch.ones(1, device="cuda").cuda().device.type, on_meta),
        "total": total.item(),
    }


@pytest.mark.skipif(importlib.util.find_spec("transformer_engine"), reason="the patches are for its absence")
def test_all_of_bridge_imports_on_a_cpu_with_no_trace_of_a_placeholder_and_accumulates_in_fp32():
    bridge = {"version": versions.PATCHED["megatron-bridge"], "has_families": True, "lora": True}
    assert on_ranks(1, after_import) == [bridge | {"te": False, "devices": ("cpu", "meta"), "total": 1025 + 2**-9}]


def exchanges_of_an_update(folder):
    with join() as mesh:
        trainer, batch = new_trainer(folder, mesh), mixed_batch()
        trainer.forward_backward(batch, EverythingLoss(batch), last=True)
        trainer.optim_step()
        groups = torch.distributed.distributed_c10d._world.pg_map  # noqa: SLF001
        counts = {group._get_sequence_number_for_group() for group in groups}  # noqa: SLF001
        mesh.barrier()
        return counts, mesh.host_group._get_sequence_number_for_group()  # noqa: SLF001


def test_one_rank_alone_trains_with_no_exchange(checkpoint):
    assert on_ranks(1, exchanges_of_an_update, checkpoint("llama")) == [({0}, 1)]


def copies_held_at_each_write(folder):
    import spmd_rl.trainer.megatron  # noqa: F401, I001
    import torch.distributed.checkpoint as stored
    from torch.multiprocessing.reductions import StorageWeakRef

    whole, save, copies, held = torch.arange(24.0).view(4, 6), torch.save, [], []

    def counting(tensor, file):
        copies.append(StorageWeakRef(tensor.untyped_storage()))
        held.append(sum(not copy.expired() for copy in copies))
        save(tensor, file)

    torch.save, read = counting, torch.zeros_like(whole)
    views = dict(zip("abcd", whole, strict=True))  # which the writer copies, as it does a GPU's tensors
    stored.save(views, checkpoint_id=folder, no_dist=True)
    stored.load(dict(zip("abcd", read, strict=True)), checkpoint_id=folder, no_dist=True)
    return held, torch.cat(list(views.values())).tolist(), read.flatten().tolist()


def test_the_checkpoint_writer_holds_one_copy_at_a_time(tmp_path):
    assert on_ranks(1, copies_held_at_each_write, tmp_path) == [([1] * 4, list(range(24)), list(range(24)))]


def test_paged_attention_equals_dense_attention():
    torch.manual_seed(0)
    lengths, counts, table = [7, 3, 9], [1, 3, 1], torch.tensor([[5, 1, 0], [2, 0, 0], [3, 6, 4]])
    caches, sequences = torch.randn(2, 7, 2, 4, 8), [torch.randn(3, length, 2, 8) for length in lengths]
    slots = torch.tensor([table[row, i // 4] * 4 + i % 4 for row, length in enumerate(lengths) for i in range(length)])
    vllm_platform.write_cache(*torch.cat(sequences, 1)[1:], *caches, slots)

    query, wanted = torch.cat([each[0, -count:] for each, count in zip(sequences, counts, strict=True)]), []
    for each, count in zip(sequences, counts, strict=True):
        dense = torch.nn.functional.scaled_dot_product_attention(*each.transpose(1, 2), is_causal=True, scale=0.3)
        wanted.append(dense.transpose(0, 1)[-count:])
    output = torch.empty_like(query)
    vllm_platform.paged_attention(query, *caches, output, torch.tensor([0, 1, 4, 5]), torch.tensor(lengths), 0.3, table)
    torch.testing.assert_close(output, torch.cat(wanted))


def sample_with_scheduler(folder, stock, prefill_tokens):
    from spmd_rl.generator.lean_decode import LeanScheduler
    from spmd_rl.plan import layout

    layout.PREFILL_TOKENS["cpu"] = prefill_tokens
    (parent,) = LeanScheduler.__bases__

    def update_as_vllm_does(scheduler, scheduled, result):
        vars(scheduler.kv_cache_manager).pop("allocate_slots", None)
        outputs = parent.update_from_output(scheduler, scheduled, result)
        for index, output in enumerate(outputs[0].outputs if outputs else ()):
            scheduler.logprobs[output.request_id].append(
                outputs[0].packed_logprobs.slice_request(index).logprobs.item()
            )
        return outputs

    if stock:
        LeanScheduler.update_from_output = update_as_vllm_does
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, stop_ids=[2, 9])
        batch, logprobs, truncated = sample(
            generator, [range(5, 5 + n) for n in (1, 15, 16, 17, 50, 50)], Sampling(), 40
        )
        return [sequence.tokens.tolist() for sequence in batch.sequences], truncated, logprobs.tolist()


def test_the_lean_scheduler_and_seeds_under_chunked_prefill_give_what_stock_vllm_gives(checkpoint):
    stock, lean = (
        on_ranks(1, sample_with_scheduler, checkpoint("llama"), *args)[0] for args in ((True, 2048), (False, 20))
    )
    assert lean[:2] == stock[:2]
    assert lean[2] == pytest.approx(stock[2], abs=1e-4)


def sample_with_kernels(folder, interpreted):
    from vllm.triton_utils import dispatcher
    from vllm.v1.worker.gpu import block_table, model_runner

    from spmd_rl.plan import layout

    if interpreted:
        dispatcher.register_kernels({name: dispatcher._registry[name][0] for name in vllm_runner.KERNELS})  # noqa: SLF001
        model_runner.BlockTables = block_table.BlockTables
    layout.PREFILL_TOKENS["cpu"] = 20  # so that some requests decode while others are still prefilled
    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh, stop_ids=[2, 9])
        prompts, samplings = [range(5, 5 + n) for n in (1, 14, 40)], [Sampling(), Sampling(0.6), Sampling(0)]
        results = [sample(generator, prompts, sampling, 6, seed=2**62) for sampling in samplings]
        return [([s.tokens.tolist() for s in batch.sequences], logprobs) for batch, logprobs, _ in results]


@pytest.mark.parametrize("name", ["llama", "hybrid-dense"])
def test_the_runners_kernels_in_torch_give_the_samples_of_vllms_own_in_tritons_interpreter(checkpoint, name):
    ours, theirs = (on_ranks(1, sample_with_kernels, checkpoint(name), each)[0] for each in (False, True))
    for (tokens, logprobs), (wanted, wanted_logprobs) in zip(ours, theirs, strict=True):
        assert tokens == wanted
        assert logprobs == pytest.approx(wanted_logprobs, abs=1e-5)


def collect_an_engine(folder):
    from vllm import LLMEngine

    with join() as mesh:
        generator = new_generator(folder, new_trainer(folder, mesh), mesh)
        (engine,) = (weakref.ref(each) for each in vars(generator).values() if isinstance(each, LLMEngine))
        del generator
        gc.unfreeze()
        gc.collect()
        return engine(), mesh.gather_objects("still joined")


def test_the_process_groups_outlive_an_engine(checkpoint):
    assert on_ranks(1, collect_an_engine, checkpoint("llama")) == [(None, ["still joined"])]


@pytest.mark.parametrize("engine", ["absent", "broken"])
def test_importing_the_libraries_prints_no_traceback_starts_no_process_and_leaves_out_the_unused(
    engine, tmp_path, monkeypatch
):
    if engine == "broken":
        (package := tmp_path / "transformer_engine").mkdir()
        (package / "__init__.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
        (record := tmp_path / "transformer_engine-2.9.0.dist-info").mkdir()
        (record / "METADATA").write_text("Name: transformer_engine\nVersion: 2.9.0\n")
    (tmp_path / "fla.py").touch()  # which only some users install
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    program = """
import sys, psutil, spmd_rl.trainer.megatron, spmd_rl.generator, humming
unused = ["megatron.bridge.models.qwen", "modelopt", "peft", "wandb", "scipy.optimize", "torch._inductor.lowering"]
unused.append("fla")
print([name for name in unused if name in sys.modules], psutil.Process().children())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "Traceback" not in result.stdout + result.stderr
    assert result.stdout.splitlines()[-1] == "[] []"


@pytest.mark.parametrize(("chosen", "rounds"), [({}, 1000), ({"OMP_WAIT_POLICY": "PASSIVE"}, 0)])
def test_torchs_threads_soon_stop_spinning_unless_the_user_has_a_policy(chosen, rounds):
    others = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", "import spmd_rl.kernels.plain"]
    result = subprocess.run(command, env=others | chosen | {"OMP_DISPLAY_ENV": "VERBOSE"}, capture_output=True)
    assert f"GOMP_SPINCOUNT = '{rounds}'".encode() in result.stderr


def test_tokens_without_a_slot_are_not_written_and_what_is_not_written_is_not_read():
    keys, values = (torch.full((2, 1, 4, 2), torch.nan) for _ in range(2))
    given = torch.tensor([[[1.0, 2.0]], [[7.0, 7.0]]])
    vllm_platform.write_cache(given, given, keys, values, torch.tensor([4, -1]))
    assert values.isfinite().sum() == 2
    output, bounds = torch.empty(1, 1, 2), torch.tensor([0, 1])
    vllm_platform.paged_attention(given[:1], keys, values, output, bounds, torch.tensor([1]), 1.0, torch.tensor([[1]]))
    assert output.tolist() == [[[1.0, 2.0]]]


def test_vllm_sees_the_rank_within_its_group_only_while_it_makes_its_configuration(monkeypatch):
    monkeypatch.setenv("RANK", "5")
    with rank_within_group(4):
        assert os.environ["RANK"] == "1"
    assert os.environ["RANK"] == "5"


def sleep_while_another_process_allocates(patched):
    from vllm.v1.worker.gpu_worker import Worker

    free, sleeps = iter([(9, 10), (8, 10)]), []
    torch.accelerator.synchronize, torch.accelerator.get_memory_info = lambda: None, lambda: next(free)
    if patched:
        sleep_beside_others.apply()
    worker = SimpleNamespace(sleep_mode_backend=SimpleNamespace(suspend=sleeps.append), model_runner=None)
    worker.vllm_config = SimpleNamespace(model_config=SimpleNamespace(enable_nccl_comm_suspend=False))
    Worker.sleep(worker, level=1)
    return len(sleeps)


def test_a_sleep_survives_another_process_taking_the_gpus_memory():
    with pytest.raises(AssertionError, match="Memory usage increased"):
        on_ranks(1, sleep_while_another_process_allocates, False)
    assert on_ranks(1, sleep_while_another_process_allocates, True) == [1]


def list_what_a_sleep_drops():
    from vllm.v1.worker.gpu_worker import Worker

    model = torch.nn.Linear(2, 2, bias=False)
    copy = torch.ones(2)
    dropped = []
    torch.accelerator.synchronize = lambda: None
    torch.accelerator.get_memory_info = lambda: (9, 10)
    worker = Worker.__new__(Worker)
    worker.model_runner = SimpleNamespace(model=model, get_draft_model=lambda: None)
    worker.model_config = SimpleNamespace(sleep_preserve_parameter_names=(), enable_nccl_comm_suspend=False)
    worker.vllm_config = SimpleNamespace(model_config=worker.model_config)
    worker._sleep_mode_backend = SimpleNamespace(suspend=dropped.append)  # noqa: SLF001
    worker.sleep(level=2)
    sleep_drops_copies.apply(worker, [copy])
    worker.sleep(level=2)
    return dropped, model.weight.data_ptr(), copy.data_ptr()


def test_a_sleep_drops_the_copies_of_weights_as_it_does_the_parameters():
    ((dropped, parameter, copy),) = on_ranks(1, list_what_a_sleep_drops)
    assert dropped == [{parameter}, {parameter, copy}]


def routers_in_bf16(folder):
    import spmd_rl.generator  # noqa: F401

    with join() as mesh:
        narrow_routers.apply()
        return new_generator(folder, new_trainer(folder, mesh, dtype="bf16"), mesh, dtype="bf16").shared_fraction()


@pytest.mark.parametrize("name", ["glm", "hybrid"])
def test_routers_that_vllm_would_widen_are_shared(checkpoint, name):
    assert on_ranks(1, routers_in_bf16, checkpoint(name)) == [1]


def reach_the_triton_experts():
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    def stop_before_the_kernel(rows):
        raise LookupError(rows.item())

    experts = SimpleNamespace(first=torch.ones(2), second=torch.ones(2))
    expert_products.set_change(experts, "second", expert_products.Change(prepare=stop_before_the_kernel))
    assert expert_products.change_of(experts.first).prepare(torch.tensor(3)) == 3
    assert "invoke_fused_moe_triton_kernel(" in inspect.getsource(triton_moe.TritonExperts.apply)
    triton_moe.invoke_fused_moe_triton_kernel(torch.tensor(7), experts.second)


def triton_experts_with_low_rank(rows, weight, first, second, gates, chosen):
    """Triton's interpreter runs the GPU's kernel. Each block has one choice of one token, as in a small decode step."""
    import triton.language as tl
    from vllm.model_executor.layers.fused_moe.experts import triton_moe

    change = expert_products.Change(low_rank=LowRank(first, second, 1.5))
    expert_products.set_change(SimpleNamespace(weight=weight), "weight", change)
    tiles = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 16, "BLOCK_SIZE_K": 16, "GROUP_SIZE_M": 1}
    plain = dict.fromkeys(
        ("use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant"), False
    )
    routing, outputs = (None, chosen.flatten().int(), torch.tensor([chosen.numel() * 16]).int()), []
    for inputs, is_gated, choices in [(rows, False, 2), (rows.repeat_interleave(2, 0), True, 1)]:  # as its two calls
        outputs.append(torch.zeros(*chosen.shape, weight.shape[1]))
        given = None, None, gates if is_gated else None, *routing, is_gated, choices, tiles
        triton_moe.invoke_fused_moe_triton_kernel(inputs, weight, outputs[-1], *given, compute_type=tl.float32, **plain)
    return outputs


def test_the_gpus_kernel_adds_each_experts_own_low_rank_product():
    torch.manual_seed(0)
    rows, weight, first, second, gates = map(torch.randn, [(3, 32), (4, 24, 32), (4, 8, 32), (4, 24, 8), (3, 2)])
    chosen = torch.tensor([[0, 3], [2, 0], [1, 2]])
    (outputs,) = on_ranks(1, triton_experts_with_low_rank, rows, weight, first, second, gates, chosen)
    wanted = torch.einsum("ti,tcoi->tco", rows, (weight + 1.5 * second @ first)[chosen])
    torch.testing.assert_close(outputs, [wanted, wanted * gates[..., None]], atol=1e-3, rtol=0)


def test_an_experts_hook_comes_before_the_gpus_kernel_and_only_for_its_own_weight():
    with pytest.raises(LookupError, match="7"):
        on_ranks(1, reach_the_triton_experts)
