"""When an engine is collected as garbage, vLLM destroys all of torch's process groups, the trainer's among them."""

from typing import Any

from spmd_rl.compat.versions import require


def apply(engine: Any) -> None:
    require("vllm")
    engine.engine_core._finalizer.detach()
