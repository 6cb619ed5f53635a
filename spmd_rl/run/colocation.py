"""The trainer and the generator on one device, and the hand-over between them."""

import contextlib
import gc
from collections.abc import Iterator

from torch import Tensor

from spmd_rl.batch import Batch
from spmd_rl.config import OnPolicyConfig
from spmd_rl.generator import Generator, ServedAdapter, SharedWeights, StopTexts, StreamedWeights
from spmd_rl.inputs.prompts import PromptInputs
from spmd_rl.plan.residents import RELEASE_GRADS
from spmd_rl.run.context import Run
from spmd_rl.run.models import Models
from spmd_rl.system.terminal import say


class Colocation(Models):
    """The models of a run. The device is the trainer's, except inside `generating`. Building this is collective."""

    def __init__(self, config: OnPolicyConfig, inputs: PromptInputs, run: Run) -> None:
        model, workload, layout, graphs = inputs.model, inputs.workload, inputs.engine, config.rollout.cuda_graphs
        super().__init__(inputs, run)
        say(f"weights   {layout.describe()}")
        self.trainer = self.load_trainer()
        weights: SharedWeights | StreamedWeights = StreamedWeights(model, self.trainer.hf_tensors)
        if layout.shared:
            weights = SharedWeights(model, self.trainer.weights())
        rounding = self.trainer.quantized.quantizers.inputs if self.trainer.quantized else {}
        adapter = None
        if model.adapter and self.trainer.adapters:
            adapter = ServedAdapter(model.adapter, self.trainer.adapters.whole)
            self.frozen |= {"reference": self.trainer.starting_model()} if config.has_reference else {}
        stops = StopTexts(config.rollout.stop, inputs.tokenizer)
        with self._phase("engine", "starting the generator", self.plan.smaller_cache), self._room_for_cache():
            self.generator = Generator(
                model, weights, run.mesh, workload, self.plan, inputs.stop_ids, graphs, rounding, adapter, stops
            )
            gc.freeze()  # or every later collection, and so every sleep, would walk the engine's objects
            self.generator.sleep()

    @contextlib.contextmanager
    def generating(self) -> Iterator[Generator]:
        """Hand the device to the generator. Collective."""
        remedy = self.plan.smaller_cache
        with contextlib.ExitStack() as room:
            with self._phase("handover", "waking the generator", remedy):
                room.enter_context(self._room_for_cache())
                self.trainer.gather_weights()
                self.generator.wake()
            with self._phase("generate", "generating", remedy):
                yield self.generator
            with self._phase("handover", "returning to the trainer", remedy):
                self.generator.sleep()
                room.close()

    def judging(self, batch: Batch) -> Tensor:
        """Collective. The reward model's scores."""
        with self.scoring("reward"):
            return self.frozen["reward"].logprobs_on_host(batch)

    @contextlib.contextmanager
    def _room_for_cache(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for trainer in self.trained.values() if RELEASE_GRADS in self.plan.measures else ():
                stack.enter_context(trainer.grads_released())
            yield
