"""vLLM's runner has a dozen small kernels around the model, which its first pass compiles one after another.

Its own warm-up does the same, and adds the kernels of every feature of sampling. Here they compile side by side.
"""

import torch
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def launch_on_blanks(runner: GPUModelRunner) -> None:
    """Go through a pass's kernels with arguments of their real types. The caller must leave out the launches."""
    states = runner.req_states
    buffers = runner.input_buffers
    tables = runner.block_tables
    computed = states.num_computed_tokens.gpu
    history = states.all_token_ids.gpu
    prefill = states.prefill_len.gpu
    starts = buffers.query_start_loc
    lengths = buffers.seq_lens
    rows = lengths.new_zeros(1, dtype=torch.int64)
    counts = lengths.new_zeros(1)

    for staged in (states.total_len, states.all_token_ids, *tables.block_tables):
        staged.stage_write(0, 0, [0])
        staged.apply_write()
    input_batch.prepare_prefill_inputs(
        buffers.input_ids, states.next_prefill_tokens, rows, starts, history, prefill, computed
    )
    input_batch.prepare_pos_seq_lens(rows, starts, computed, buffers.positions, lengths)
    input_batch.combine_sampled_and_draft_tokens(
        buffers.input_ids, rows, states.last_sampled_tokens, starts, lengths, prefill, states.draft_tokens, counts, 1
    )
    tables.gather_block_tables(rows, num_reqs_padded=1, num_computed_tokens=computed)
    tables.compute_slot_mappings(rows, starts, buffers.positions, num_tokens_padded=1)
    input_batch.get_num_sampled_and_rejected(counts, lengths, counts, rows, prefill)
    penalized = runner.sampler.penalties_state.output_bin_counts
    for stride in (1, 2):  # Triton compiles a kernel of its own for a 1
        tokens = rows.new_zeros(1, stride)
        sampled = states.last_sampled_tokens, penalized, tokens, counts, counts
        input_batch.post_update(
            rows, computed, *sampled, starts, history, states.total_len.gpu, None, states.draft_tokens
        )
