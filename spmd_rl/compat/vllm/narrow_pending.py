"""vLLM gives the room for a delta net's pending tokens the state's own type, which is fp32.

Our decode kernel reads all of that room in every step, and keeps the keys and the moves in fp16.
"""

import functools

import torch


@functools.cache
def apply() -> None:
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator

    vllms_types = MambaStateDtypeCalculator.gated_delta_net_state_dtype

    def types_with_narrow_room(model_dtype: torch.dtype, *settings: object) -> tuple[torch.dtype, ...]:
        recent, state, *room = vllms_types(model_dtype, *settings)
        if room and model_dtype.itemsize == 2:
            room[:2] = torch.float16, torch.float16
        return recent, state, *room

    MambaStateDtypeCalculator.gated_delta_net_state_dtype = staticmethod(types_with_narrow_room)
