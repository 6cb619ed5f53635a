"""When an engine is collected as garbage, vLLM destroys all of torch's process groups, the trainer's among them."""

from typing import Any


def apply(engine: Any) -> None:
    engine.engine_core._finalizer.detach()
