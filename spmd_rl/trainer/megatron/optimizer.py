"""AdamW with its learning-rate schedule, and Megatron's distributed form of it, whose state is on the device."""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import ChainedOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer.clip_grads import clip_grad_by_total_norm_fp32
from megatron.core.optimizer.optimizer_config import ParamKey, ParamWithNamePredicate
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler, ParamGroupOverride
from torch import Tensor
from torch.nn import Parameter

from spmd_rl.batch import Metrics
from spmd_rl.compat.megatron import lone_exchanges
from spmd_rl.config import OptimConfig
from spmd_rl.errors import RunError
from spmd_rl.trainer.loss_scale import LossScale

_MOMENTS = ("exp_avg", "exp_avg_sq")
STATE_KINDS = ("weight", *_MOMENTS)  # the fp32 tensors that a parameter has: its master weight, and Adam's moments


def is_spared_decay(parameter: Tensor, name: str) -> bool:
    """Tell whether weight decay leaves a parameter alone: a vector, or a bias, which for experts is a stack of them."""
    return parameter.ndim == 1 or name.endswith(".bias")


@dataclass(frozen=True)
class Slice:
    """The fp32 values for the range of a flattened parameter that one rank updates."""

    start: int
    values: Tensor


@dataclass
class Counts:
    """All of the optimizer's state that is not a tensor."""

    updates: int = 0  # the schedule's, skipped ones included
    adam_steps: int = 0
    skips_in_a_row: int = 0  # but for those that a smaller loss scale may mend
    loss_scale: LossScale = field(default_factory=LossScale)  # only in fp16


class Optimizer(ABC):
    """Each data-parallel rank updates its own slice of the weights, in place."""

    def __init__(self, config: OptimConfig, scheduled: ChainedOptimizer | SimpleNamespace) -> None:
        """The schedule writes the learning rate into `scheduled.param_groups`."""
        if config.decay != "constant" and config.decay_updates is None:
            raise ValueError("a decay needs `decay_updates`")
        self._config = config
        self.counts = Counts()
        horizon = config.decay_updates or config.warmup_updates + 1
        self._schedule = OptimizerParamScheduler(
            scheduled,
            init_lr=0.0,
            max_lr=config.lr,
            min_lr=config.min_lr,
            lr_warmup_steps=config.warmup_updates,
            lr_decay_steps=horizon,
            lr_decay_style=config.decay,
            start_wd=config.weight_decay,
            end_wd=config.weight_decay,
            wd_incr_steps=horizon,
            wd_incr_style="constant",
        )

    def step(self) -> Metrics:
        """Collective. Clip the reduced gradients and update the weights, unless any rank's gradient is not finite."""
        counts = self.counts
        if counts.adam_steps == 0:
            torch.cuda.empty_cache()  # or Adam's moments would settle in the activations' blocks, and fragment them
        counts.updates += 1  # before the update, so that a warm-up's first learning rate is not 0
        self._schedule.step(counts.updates - self._schedule.num_steps)
        lr = float(self._schedule.get_lr({}))
        with lone_exchanges.skipped_by_optimizer():
            grad_norm = float(self._gradient_norm())
        is_finite = math.isfinite(grad_norm)
        if is_finite:
            self._update(lr, grad_norm)
            counts.adam_steps += 1
            counts.skips_in_a_row = 0
        elif not counts.loss_scale.can_shrink:
            counts.skips_in_a_row += 1
        if counts.skips_in_a_row > self._config.max_skips:
            other_type = ", or --model.dtype bf16" if counts.loss_scale.value else ""
            raise RunError(
                f"the gradient of update {counts.updates} is not finite, which makes {counts.skips_in_a_row} in a row "
                f"(--optim.max-skips {self._config.max_skips}); try a lower --optim.lr{other_type}"
            )
        metrics = {"grad_norm": grad_norm, "lr": lr, "skipped_updates": float(not is_finite)}
        if counts.loss_scale.value:
            metrics["loss_scale"] = counts.loss_scale.value
            counts.loss_scale.note_update(is_finite)
        return metrics

    def resume(self, counts: Counts) -> None:
        """Collective. Go on from the state that a checkpoint has been read into `slices`."""
        self.counts = counts
        self.write_weights()

    @abstractmethod
    def slices(self, kind: str) -> dict[Parameter, Slice]:
        """Return this rank's part of one of the `STATE_KINDS`, by parameter."""

    @abstractmethod
    def write_weights(self) -> None:
        """Copy the master weights into this rank's slices of the model's tensors."""

    @abstractmethod
    def _gradient_norm(self) -> float:
        """Collective. Return the norm of the full gradient, so that all ranks decide alike."""

    @abstractmethod
    def _update(self, lr: float, grad_norm: float) -> None:
        """Clip the gradients, take a step of AdamW, and write this rank's slices of the model's tensors."""


class DeviceOptimizer(Optimizer):
    """Megatron's distributed optimizer. It has one part for the dense weights, and one for any experts."""

    def __init__(
        self,
        chunks: list[DistributedDataParallel],
        config: OptimConfig,
        dtype: torch.dtype,
        separate_masters: bool = False,
    ) -> None:
        """With `separate_masters`, fp32 weights have masters too, so that the model's tensors may be overwritten."""
        settings = OptimizerConfig(
            lr=config.lr,
            min_lr=config.min_lr,
            weight_decay=config.weight_decay,
            adam_beta1=config.beta1,
            adam_beta2=config.beta2,
            adam_eps=config.eps,
            clip_grad=config.clip_grad,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
        )
        spared = ParamKey(with_name_predicate=ParamWithNamePredicate("spared_decay", is_spared_decay))
        overrides = {spared: ParamGroupOverride(wd_mult=0.0)}
        with lone_exchanges.skipped_by_optimizer():
            self._optimizer = get_megatron_optimizer(settings, chunks, overrides, use_gloo_process_groups=False)
        self._parts = [part for part in self._optimizer.chained_optimizers if not part.is_stub_optimizer]
        for part in self._parts:
            if isinstance(part.optimizer, torch.optim.AdamW):  # and not Transformer Engine's, which is fused anyway
                for group in part.optimizer.param_groups:
                    group["fused"] = True  # the default is slower, and makes a temporary copy of a whole moment
            if separate_masters:
                for view in itertools.chain.from_iterable(part.shard_fp32_groups):
                    view.data = view.data.clone()
        super().__init__(config, self._optimizer)

    def step(self) -> Metrics:
        metrics = super().step()
        self._optimizer.zero_grad()
        return metrics

    def _gradient_norm(self) -> float:
        self._optimizer.prepare_grads()
        return self._optimizer.get_grad_norm()

    def _update(self, lr: float, grad_norm: float) -> None:
        if self._config.clip_grad:
            for part in self._parts:
                clip_grad_by_total_norm_fp32(part.get_parameters(), self._config.clip_grad, grad_norm)
        self._optimizer.step_with_ready_grads()  # with the learning rate that the schedule has written

    def slices(self, kind: str) -> dict[Parameter, Slice]:
        slices = {}
        for part in self._parts:
            for parameter, (group, index) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][index]
                start = part._get_model_param_range_map(parameter)["param"].start
                if kind == "weight":
                    slices[parameter] = Slice(start, master)
                else:
                    slices[parameter] = Slice(start, _adam_state(part.optimizer, master)[kind])
        return slices

    @torch.no_grad()
    def resume(self, counts: Counts) -> None:
        for part in self._parts:
            # torch's Adam counts its steps by parameter, and Transformer Engine's by group.
            for state in part.optimizer.state.values():
                state["step"].fill_(counts.adam_steps)
            for group in part.optimizer.param_groups:
                group["step"] = counts.adam_steps
        super().resume(counts)

    @torch.no_grad()
    def write_weights(self) -> None:
        for part in self._parts:
            part._copy_main_params_to_model_params()


def _adam_state(adam: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Return Adam's state for a master weight. Adam makes it at its first step, so before that it is made here."""
    state = adam.state[master]
    if not state:
        for name in _MOMENTS:
            state[name] = torch.zeros_like(master)
        state["step"] = master.new_zeros(())
    return state
