"""Several decode steps for one pass through vLLM's scheduler and runner, which takes longer than a short step does.

A step's graph reads its tokens, positions, lengths and cache slots from buffers that stay in place. Between two replays
those move on by one token, on the device. A sequence that stops within a stride is still decoded to the end of the
next, so the dearer the steps are, the fewer of them a stride has.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from spmd_rl.errors import RunError
from spmd_rl.generator.lean_decode import LeanScheduler
from spmd_rl.model.pretrained import Pretrained

_BYTES = 48e9  # that a stride reads at most: 16 ms on an H100

type Again = Callable[[Tensor], Tensor]  # repeats the pass that gave these hidden states, on what its buffers now hold


def apply(scheduler: LeanScheduler, runner: Any, again: Again, model: Pretrained, cache: int) -> None:
    """`cache` is the KV cache's bytes."""
    weights = list(runner.get_model().parameters())
    routed = sum(each.nbytes for each in weights if each.ndim == 3) if model.experts else 0
    dense, chosen = sum(each.nbytes for each in weights) - routed, model.chosen_share

    def affordable(sequences: int) -> int:
        return int(_BYTES / (dense + routed * min(chosen * sequences, 1) + cache * scheduler.kv_cache_manager.usage))

    scheduler.affordable_steps = affordable
    runner.sample = functools.partial(_sample, runner.sample, scheduler, runner, again)


def remove(runner: Any) -> None:
    """Before the runner's shutdown, which frees the graphs only if nothing else holds their manager."""
    del runner.sample, runner.cudagraph_manager.run_fullgraph


def replaying(graphs: Any) -> Again:
    """For vLLM's manager of graphs, which must have one for every number of sequences."""
    run, last = graphs.run_fullgraph, dict[str, Any]()

    def run_and_remember(graph: Any) -> Tensor:
        last.update(graph=graph, hidden=run(graph))
        return last["hidden"]

    def again(hidden: Tensor) -> Tensor:
        if hidden is not last.get("hidden"):
            raise RunError(f"vLLM decoded {len(hidden)} sequences outside its graphs; pass --rollout.no-cuda-graphs")
        return run(last["graph"])

    graphs.run_fullgraph = run_and_remember
    return again


def _sample(
    stock: Callable[..., Any],
    scheduler: LeanScheduler,
    runner: Any,
    again: Again,
    hidden: Tensor,
    batch: Any,
    grammar: None,
) -> tuple[SamplerOutput, Tensor, Tensor]:
    """A row for each sequence, with a column for each step."""
    steps, count = [stock(hidden, batch, grammar)[0]], batch.num_reqs
    if scheduler.stride == 1:
        return steps[0], steps[0].num_sampled, steps[0].num_rejected
    ids, positions, lengths = batch.input_ids[:count, None], batch.positions[:count], batch.seq_lens[:count]
    for _ in range(scheduler.stride - 1):
        ids.copy_(steps[-1].sampled_token_ids)
        positions += 1
        lengths += 1
        runner.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens_after_padding
        )
        runner.model_state.prepare_inputs(batch, runner.req_states)  # positions with several axes
        steps.append(stock(again(hidden), batch, grammar)[0])
    tokens = torch.cat([step.sampled_token_ids for step in steps], 1)
    logprobs = torch.cat([step.logprobs_tensors.logprobs for step in steps], 1)
    # vLLM counts a sequence's scheduled token as computed, less those that were rejected.
    sampled, rejected = torch.full_like(lengths, len(steps)), torch.full_like(lengths, 1 - len(steps))
    return SamplerOutput(tokens, LogprobsTensors(tokens, logprobs, tokens), None, sampled, rejected), sampled, rejected
