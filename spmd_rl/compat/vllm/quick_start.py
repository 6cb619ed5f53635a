"""While vLLM builds an engine, it spends seconds on three things that a run does not need.

It tries its sampler with every feature, in order to measure the memory, and so compiles a dozen kernels. It twice
lets the garbage collector walk all that has been imported. And it imports all of OpenAI's types, to render chats.
It also has no hooks for the moments before it lays out its cache, and before it captures.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import NoReturn
from unittest import mock

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.renderers import BaseRenderer
from vllm.v1.engine import llm_engine
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

type Hook = Callable[[GPUModelRunner], None]


@contextlib.contextmanager
def applied(before_cache: Hook, before_capture: Hook) -> Iterator[None]:
    """Wrap the building of an engine. Each hook gets its runner, which by then has the model."""
    load = Worker.load_model
    capture = GPUModelRunner.capture_model

    def load_and_call(worker: Worker, **options: object) -> None:
        load(worker, **options)
        with set_current_vllm_config(worker.vllm_config):
            before_cache(worker.model_runner)

    def call_and_capture(runner: GPUModelRunner, **options: object) -> int:
        before_capture(runner)
        return capture(runner, **options)

    with (
        mock.patch.object(Worker, "load_model", load_and_call),
        mock.patch.object(GPUModelRunner, "capture_model", call_and_capture),
        mock.patch.object(GPUModelRunner, "_dummy_sampler_run", _do_nothing),
        mock.patch.object(gc, "unfreeze", _do_nothing),
        mock.patch.object(llm_engine, "renderer_from_config", _TokenRenderer),
    ):
        yield


class _TokenRenderer(BaseRenderer):
    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config, tokenizer=None)

    def render_messages(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError("this engine takes token ids")


def _do_nothing(*_: object, **__: object) -> None:
    pass
