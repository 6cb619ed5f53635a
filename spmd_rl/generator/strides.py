"""Several decode steps for one pass through vLLM's scheduler and runner, which takes longer than a short step does.

A step's graph reads its tokens, positions, lengths and cache slots from buffers that stay in place. Between two replays
those move on by one token, on the device. A sequence that stops within a stride is still decoded to the end of the
next, so the dearer the steps are, the fewer of them a stride has.

Engines that share experts exchange tokens in every step. They take the shortest of their strides, and an idle one
repeats its empty pass as often.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from spmd_rl.errors import RunError
from spmd_rl.generator.lean_decode import LeanScheduler
from spmd_rl.model.pretrained import Pretrained

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_ENOUGH_BYTES_READ = 48e9  # in one stride: 16 ms on an H100, in which the host prepares the next

type RepeatPass = Callable[[Tensor], Tensor]  # repeats the pass that gave these hidden states, on its buffers' contents
type Sampled = tuple[SamplerOutput, Tensor, Tensor]  # with each sequence's counts of sampled and of rejected tokens


def apply(
    scheduler: LeanScheduler, runner: GPUModelRunner, repeat_pass: RepeatPass, model: Pretrained, cache_bytes: int
) -> None:
    """Let the scheduler plan strides, and make the runner carry them out."""
    weights = list(runner.get_model().parameters())
    expert_bytes = 0
    if model.experts:
        expert_bytes = sum(weight.nbytes for weight in weights if weight.ndim == 3)
    dense_bytes = sum(weight.nbytes for weight in weights) - expert_bytes
    chosen_share = model.chosen_share * runner.dp_size  # the other engines send about as many tokens

    def affordable_steps(sequences: int) -> int:
        expert_share = min(chosen_share * sequences, 1)
        step_bytes = dense_bytes + expert_bytes * expert_share + cache_bytes * scheduler.kv_cache_manager.usage
        return math.ceil(_ENOUGH_BYTES_READ / step_bytes)

    scheduler.affordable_steps = affordable_steps
    runner.sample = functools.partial(_sample_stride, runner.sample, scheduler, runner, repeat_pass)
    if runner.dp_size > 1:
        scheduler.agree_on_stride = _agree_on_stride
        runner._dummy_run = functools.partial(_idle_stride, runner._dummy_run, scheduler, repeat_pass)


def remove(runner: GPUModelRunner) -> None:
    """Undo the changes before the runner's shutdown, which frees the graphs only if nothing holds their manager."""
    del runner.sample
    if runner.dp_size > 1:
        del runner._dummy_run
    del runner.cudagraph_manager.run_fullgraph


def replaying(manager: CudaGraphManager) -> RepeatPass:
    """Return a function that replays the manager's last graph. It must have a graph for every number of sequences."""
    run_graph = manager.run_fullgraph
    last_graph: BatchExecutionDescriptor | None = None
    last_hidden: Tensor | None = None

    def run_and_remember(graph: BatchExecutionDescriptor) -> Tensor:
        nonlocal last_graph, last_hidden
        hidden = run_graph(graph)
        last_graph = graph
        last_hidden = hidden
        return hidden

    def repeat_pass(hidden: Tensor) -> Tensor:
        if hidden is not last_hidden:
            raise RunError(f"vLLM decoded {len(hidden)} sequences outside its graphs; pass --rollout.no-cuda-graphs")
        return run_graph(last_graph)

    manager.run_fullgraph = run_and_remember
    return repeat_pass


def _agree_on_stride(stride: int) -> int:
    """Collective over the engines that share experts, once before each pass."""
    shortest = torch.tensor([stride], device="cpu")
    dist.all_reduce(shortest, dist.ReduceOp.MIN, get_dp_group().cpu_group)
    return int(shortest)


@torch.inference_mode()
def _idle_stride(
    vllms_pass: Callable[..., tuple[Tensor, Tensor]],
    scheduler: LeanScheduler,
    repeat_pass: RepeatPass,
    *args: object,
    **kwargs: object,
) -> None:
    """Run the empty pass of an idle engine once for each step of the others' stride. It writes to no sequence."""
    stride = scheduler.offer_stride_while_idle()
    hidden, _ = vllms_pass(*args, **kwargs)
    for _ in range(stride - 1):
        repeat_pass(hidden)


def _sample_stride(
    vllms_sample: Callable[..., Sampled],
    scheduler: LeanScheduler,
    runner: GPUModelRunner,
    repeat_pass: RepeatPass,
    hidden: Tensor,
    batch: InputBatch,
    grammar: GrammarOutput | None,
) -> Sampled:
    """Sample a stride's first step, and run its others. The result has a row for each sequence, and a column a step."""
    output, _, _ = vllms_sample(hidden, batch, grammar)
    if scheduler.stride == 1:
        return output, output.num_sampled, output.num_rejected

    # These are views of the buffers that the graph reads.
    ids = batch.input_ids[: batch.num_reqs, None]
    positions = batch.positions[: batch.num_reqs]
    lengths = batch.seq_lens[: batch.num_reqs]
    steps = [output]
    while len(steps) < scheduler.stride:
        ids.copy_(output.sampled_token_ids)
        positions += 1
        lengths += 1
        runner.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
        )
        runner.model_state.prepare_inputs(batch, runner.req_states)  # positions with several axes
        output, _, _ = vllms_sample(repeat_pass(hidden), batch, grammar)
        steps.append(output)

    tokens = torch.cat([step.sampled_token_ids for step in steps], 1)
    logprobs = torch.cat([step.logprobs_tensors.logprobs for step in steps], 1)
    # vLLM counts a sequence's scheduled token as computed, less those that were rejected.
    sampled = torch.full_like(lengths, len(steps))
    rejected = torch.full_like(lengths, 1 - len(steps))
    return SamplerOutput(tokens, LogprobsTensors(tokens, logprobs, tokens), None, sampled, rejected), sampled, rejected
