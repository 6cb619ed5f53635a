"""The models of a run on one rank's device: their memory plan, their loading, and the hand-over between them.

Megatron and vLLM take seconds to import, so a session imports each only if its models need it.
"""

import contextlib
import functools
import gc
import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from spmd_rl.batch import FIRST_PICTURE_ID, Batch
from spmd_rl.config import AlgorithmConfig, OptimConfig, RolloutConfig, TrainConfig, with_horizon
from spmd_rl.config.models import POLICY, REFERENCE
from spmd_rl.errors import RunError, UsageError, explaining_memory
from spmd_rl.inputs.common import ModelInputs
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read_ahead import reading_ahead
from spmd_rl.monitor.clock import Clock
from spmd_rl.plan.fast_paths import choose_fast_paths
from spmd_rl.plan.footprint import GIB, ExtraModel, Footprint
from spmd_rl.plan.hardware import Memory
from spmd_rl.plan.lengths import has_given_lengths
from spmd_rl.plan.memory import plan_memory
from spmd_rl.plan.residents import OFFLOAD_OPTIMIZER, RECOMPUTE, RELEASE_GRADS, SLEEP, offload_saving
from spmd_rl.quant.scheme import Quantization, describe_counts
from spmd_rl.run.towers import Towers
from spmd_rl.system.distributed import Mesh
from spmd_rl.system.gc import importing
from spmd_rl.system.mirror import MirroredMesh
from spmd_rl.system.terminal import say

if TYPE_CHECKING:
    from spmd_rl.generator import Generator
    from spmd_rl.trainer.megatron import MegatronModel, Trainer
    from spmd_rl.trainer.megatron.state_writer import StateWriter


class Session:
    """The models that a configuration declares. An algorithm has it as `self.models`.

    The constructor plans the memory, and `load` loads the models. The constructor and all methods are collective.
    The trainer has the device, except inside `generating`.
    """

    generator: "Generator"  # once it is loaded, in a run that samples

    def __init__(
        self,
        config: AlgorithmConfig,
        inputs: ModelInputs,
        mesh: Mesh,
        clock: Clock,
        measure_memory: Callable[[], Memory],
    ) -> None:
        """`measure_memory` is called once the libraries and their communicators have taken theirs."""
        self._config = config
        self._inputs = inputs
        self._mesh = mesh
        self._clock = clock
        self.frozen: dict[str, MegatronModel] = {}  # by role
        self.trained: dict[str, Trainer] = {}  # by role, the policy first
        self._unwritten: list[StateWriter] | None = None  # inside `deferring_tensors`
        self._towers = Towers(inputs, mesh.device)

        self._start_libraries()
        memory = measure_memory()
        device = mesh.device.type
        self.plan = plan_memory(inputs.model, inputs.workload, config, mesh.size, device, memory.free, memory.host)
        if config.trains_policy:
            say(f"memory    {memory.free / GIB:.1f} GiB free: {self.plan.describe(memory.in_use)}")
        saves_on_the_way = config.checkpoint.keep and config.checkpoint.every < config.steps
        if config.trains_policy and saves_on_the_way and not config.rehearse:
            say(f"saving    {self.plan.describe_saving()}")

    def load(self, saved: Path | None = None, as_quantized: bool = False) -> None:
        """Load every model but the temporary ones. Those that train go on from the state in `saved`, if there is one.

        `as_quantized` is for a policy without an optimizer: if a quantized run wrote it, it is rounded as it was there.
        """
        if saved is not None:
            self._check_same_trained_models(saved)
        if self.frozen:  # so far, only temporary models can have been loaded
            self.frozen.clear()
            self._towers.clear()
            gc.collect()
        # The frozen models come first, so that those that are offloaded never meet the trainer on the device.
        for extra in self._inputs.workload.extra_models:
            if not extra.trains:
                self._load_frozen(extra)
        if self._config.trains_policy:
            self._load_trained(saved)
        if self._config.generator_options is not None:
            self._start_generator(self._config.generator_options, as_quantized)
        else:
            say(choose_fast_paths(self._inputs.model, self._mesh.device.type).describe())

    def save(self, folder: Path) -> None:
        """Write the state of every model that trains. `load` reads it back."""
        for role, trainer in self.trained.items():
            _state_folder(folder, role).mkdir(exist_ok=True)
            if self._unwritten is None:
                trainer.save(_state_folder(folder, role))
            else:
                waiting = functools.partial(self._clock.pause, "save")
                self._unwritten.append(trainer.begin_save(_state_folder(folder, role), waiting))

    @contextlib.contextmanager
    def deferring_tensors(self) -> Iterator[list["StateWriter"]]:
        """Have `save` write only the small files. The list that this yields gets the writers of the rest."""
        self._unwritten = []
        try:
            yield self._unwritten
        finally:
            self._unwritten = None

    # Taking turns on the device. Each turn is timed, and a lack of memory in it is explained.

    @contextlib.contextmanager
    def generating(self) -> Iterator["Generator"]:
        """Hand the device to the generator, with the policy's latest weights."""
        remedy = self._smaller_cache()
        with contextlib.ExitStack() as room:
            with self._phase("handover", "waking the generator", remedy):
                room.enter_context(self._room_for_cache())
                if POLICY in self.trained:
                    self.trained[POLICY].gather_weights()
                self.generator.wake()
            with self._phase("generate", "generating", remedy):
                yield self.generator
            with self._phase("handover", "returning to the trainer", remedy):
                self.generator.sleep()
                room.close()

    def training(self) -> contextlib.AbstractContextManager[None]:
        """Wrap the passes and updates of the trained models. Their time is logged as `time/train`."""
        savings = self.plan.savings
        remedies = [self._smaller_micro_batch()]
        if RECOMPUTE not in savings:
            remedies.append("pass --train.recompute True")
        if SLEEP not in savings and self._config.generator_options is not None:
            remedies.append("pass --memory.sleep True")
        if OFFLOAD_OPTIMIZER not in savings:
            remedies.append("pass --memory.offload-optimizer True")
        return self._phase("train", "training", ", or ".join(remedies))

    @contextlib.contextmanager
    def running(self, role: str) -> Iterator["MegatronModel"]:
        """Yield the frozen model with this role. The time inside the block is logged as `time/ROLE`."""
        if role not in self.frozen:
            self._load_temporary(role)
        remedy = f"{self._smaller_micro_batch()}, or pass --memory.offload-optimizer True"
        with self._phase(role, f"running the {role} model", remedy):
            yield self.frozen[role]

    def logprobs(self, role: str, batch: Batch) -> NDArray[np.float32]:
        """Return a frozen language model's logprobs of the batch's trained tokens, flat."""
        if any(extra.role == role and extra.model.has_score for extra in self._inputs.extra_models):
            raise RunError(f"a model in the role {role!r} gives `values`; for its logprobs, declare it in another role")
        with self.running(role) as model:
            return model.logprobs_on_host(clip_to_vocabulary(batch, model.vocab_size)).numpy()

    @contextlib.contextmanager
    def _phase(self, name: str, activity: str, remedy: str) -> Iterator[None]:
        with explaining_memory(activity, remedy), self._clock.phase(name):
            yield

    @contextlib.contextmanager
    def _room_for_cache(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if RELEASE_GRADS in self.plan.savings:
                for trainer in self.trained.values():
                    stack.enter_context(trainer.grads_released())
            yield

    def _smaller_cache(self) -> str:
        return f"lower --memory.kv-cache-gib from {self.plan.kv_cache_bytes / GIB:.3g}"

    def _smaller_micro_batch(self) -> str:
        return f"lower --train.micro-batch-tokens from {self.plan.micro_batch_tokens}"

    # Loading

    def _start_libraries(self) -> None:
        model = self._inputs.model
        with self._clock.phase("import"), importing(), reading_ahead(model.weight_files):
            if self._config.trains_policy and self._mesh.device.type == "cuda":
                from spmd_rl.trainer.warm_up import start_compiling

                start_compiling(model, self._mesh)
            if self._config.generator_options is not None:
                importlib.import_module("spmd_rl.generator")
            if not self._config.trains_policy:
                return
            from spmd_rl.trainer.megatron import connect

        models = [model, *(extra.model for extra in self._inputs.extra_models)]
        with self._clock.phase("load"):
            connect(self._mesh, any(each.experts for each in models))

    def _loading(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._phase("load", f"loading the {what}", "use more ranks, or a larger --parallel.tp, .pp or .ep")

    def _planned_train_options(self) -> TrainConfig:
        """All models get the same options, so that a rank has the same share of a batch in each of them."""
        return replace(
            self._config.train,
            micro_batch_tokens=self.plan.micro_batch_tokens,
            recompute=RECOMPUTE in self.plan.savings,
            keep_logits=self.plan.keeps_logits,
            keep_fp8_weights=self.plan.keeps_fp8_weights,
        )

    def _load_temporary(self, role: str) -> None:
        for extra in self._inputs.extra_models:
            if extra.role == role and extra.temporary and not self.trained:
                self._load_frozen(extra)
                return
        if role in self.trained:
            raise RunError(f"the {role} is not frozen; its trainer is `models.trained[{role!r}]`")
        roles = ", ".join(self.frozen) or "none"
        raise RunError(
            f"no frozen model has the role {role!r} now (loaded: {roles}); "
            "see `declare_models` in the algorithm's Config"
        )

    def _check_same_trained_models(self, saved: Path) -> None:
        """The next checkpoint would replace the only copy of a trained model that is no longer declared."""
        declared = {extra.role for extra in self._inputs.extra_models if extra.trains}
        stored = {index.parent.name for index in saved.glob("*/.metadata")}
        if declared - stored:
            role = min(declared - stored)
            raise UsageError(f"--output-dir holds a run that did not train the {role}; choose another folder")
        if stored - declared:
            role = min(stored - declared)
            raise UsageError(f"--output-dir holds a run that trained the {role} too; declare it, or choose another")

    def _load_frozen(self, extra: ExtraModel) -> None:
        from spmd_rl.trainer.megatron import FrozenModel

        with self._loading(extra.role):
            self.frozen[extra.role] = FrozenModel(
                extra.model,
                self._planned_train_options(),
                replace(self._mesh, parallel=extra.parallel),
                seed=self._config.seed,
                offload=offload_saving(extra.role) in self.plan.savings,
                # Its distribution is over the ids that the policy has too.
                vocab_size=min(extra.model.config.vocab_size, self._inputs.model.config.vocab_size),
                user_config=self._config.train,
                tower=self._towers.of(extra.model),
            )

    def _load_trained(self, saved: Path | None) -> None:
        inputs = self._inputs
        policy = self._load_trainer(POLICY, inputs.model, self._mesh, saved, inputs.quantization)
        for extra in inputs.extra_models:
            if extra.trains:
                self._load_trainer(extra.role, extra.model, replace(self._mesh, parallel=extra.parallel), saved)
            elif extra.role == REFERENCE and policy.adapters and not extra.temporary:
                self.frozen[REFERENCE] = policy.starting_model()  # on the policy's own frozen weights
        if policy.quantized is not None and not self._mesh.is_mirrored:  # the count needs the other ranks' layers
            say(f"quant     {describe_counts(policy.quantized.counts())}")

    def _load_trainer(
        self, role: str, model: Pretrained, mesh: Mesh, saved: Path | None, quantization: Quantization | None = None
    ) -> "Trainer":
        from spmd_rl.trainer.megatron import Trainer

        if saved is not None:
            saved = _state_folder(saved, role)
        with self._loading(model.role):
            self.trained[role] = Trainer(
                model,
                self._planned_train_options(),
                self._optimizer_options(role),
                mesh,
                seed=self._config.seed,
                offload=OFFLOAD_OPTIMIZER in self.plan.savings,
                saved=saved,
                quantization=quantization,
                user_config=self._config.train,
                tower=self._towers.of_policy() if role == POLICY else self._towers.of(model),
            )
        return self.trained[role]

    def _optimizer_options(self, role: str) -> OptimConfig:
        """A schedule that names no end of its own is laid out over the run's updates."""
        optim = next(spec.optim for spec in self._config.declare_models() if spec.role == role)
        assert optim is not None
        if optim.decay_updates is None:
            return with_horizon(replace(self._config, optim=optim)).optim
        return optim

    def _start_generator(self, options: RolloutConfig, as_quantized: bool) -> None:
        from spmd_rl.generator import Generator, StopTexts
        from spmd_rl.generator.stand_in import StandInWeights
        from spmd_rl.run.serving import serve_from_disk, serve_from_trainer

        inputs = self._inputs
        if POLICY in self.trained:
            policy = serve_from_trainer(inputs, self.trained[POLICY])
        else:
            policy = serve_from_disk(inputs.model, self._mesh, as_quantized)
        mesh = self._mesh
        if isinstance(mesh, MirroredMesh) and mesh.parallel.pp > 1:
            footprint = Footprint(inputs.model, inputs.workload, self._config, mesh.size, mesh.device.type)
            policy = replace(policy, weights=StandInWeights(inputs.model, footprint, mesh))
        fast_paths = choose_fast_paths(
            inputs.model,
            self._mesh.device.type,
            inputs.workload.engine,
            options.cuda_graphs,
            reads_pictures=inputs.workload.picture_tokens > 0,
            has_trainer=POLICY in self.trained,
        )
        say(fast_paths.describe())
        if has_given_lengths(self._config, inputs.workload.engine):
            options = replace(options, ignore_eos=True, stop=())
        stop_ids = [] if options.ignore_eos else inputs.tokenizer.stop_ids
        with self._phase("engine", "starting the generator", self._smaller_cache()), self._room_for_cache():
            self.generator = Generator(
                inputs.model,
                policy.weights,
                self._mesh,
                inputs.workload,
                self.plan,
                stop_ids,
                options.cuda_graphs,
                policy.input_quantizers,
                policy.adapter,
                StopTexts(options.stop, inputs.tokenizer),
                self._towers.of_policy(),
            )
            gc.freeze()  # or every later collection, and so every sleep, would walk the engine's objects
            self.generator.sleep()


def clip_to_vocabulary(batch: Batch, vocab_size: int) -> Batch:
    """The policy may sample a spare row of its vocabulary, beyond all tokens, that another model lacks."""
    sequences = []
    for sequence in batch.sequences:
        tokens = np.where(sequence.tokens < FIRST_PICTURE_ID, sequence.tokens.clip(max=vocab_size - 1), sequence.tokens)
        sequences.append(replace(sequence, tokens=tokens))
    return replace(batch, sequences=tuple(sequences))


def _state_folder(state: Path, role: str) -> Path:
    """A checkpoint has the policy's state at the top, and any other model's in a folder named after its role."""
    if role == POLICY:
        return state
    return state / role
