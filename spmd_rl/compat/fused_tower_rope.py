"""transformers rotates the queries and keys of Qwen's vision towers in a dozen passes over fp32 copies of them.

That moves more bytes than all the rest of a layer. We compile its own function, which on a CPU changes nothing.
"""

import functools
import importlib

from spmd_rl.kernels.plain import fused


@functools.cache
def apply(model_type: str) -> None:
    modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    if hasattr(modeling, "apply_rotary_pos_emb_vision"):
        vars(modeling)["apply_rotary_pos_emb_vision"] = fused(modeling.apply_rotary_pos_emb_vision)
