"""Megatron's distributed AdamW, with its learning-rate schedule."""

import math
from typing import Any

import torch
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch import Tensor

from spmd_rl.batch import Metrics
from spmd_rl.config import OptimConfig
from spmd_rl.errors import RunError


class Optimizer:
    """Each data-parallel rank updates its own slice of the weights, and then all gather the result in place."""

    def __init__(self, chunks: list[Any], config: OptimConfig, dtype: torch.dtype) -> None:
        if config.decay != "constant" and config.decay_updates is None:
            raise ValueError("a decay needs `decay_updates`")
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
        self._optimizer = get_megatron_optimizer(settings, chunks, use_gloo_process_groups=False)
        for part in self._optimizer.chained_optimizers:
            if isinstance(part.optimizer, torch.optim.AdamW):  # and not Transformer Engine's, which is fused anyway
                for group in part.optimizer.param_groups:
                    group["fused"] = True  # the default is slower, and makes a temporary copy of a whole moment
        horizon = config.decay_updates or config.warmup_updates + 1
        self._schedule = OptimizerParamScheduler(
            self._optimizer,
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
        """Collective. Clip the reduced gradients and update the weights."""
        if not self._schedule.num_steps:
            torch.cuda.empty_cache()  # or Adam's moments would settle in the activations' blocks, and fragment them
        self._schedule.step(1)  # before the update, so that the first one of a warm-up is not at rate 0
        _, grad_norm, _ = self._optimizer.step()
        if not math.isfinite(grad_norm):
            raise RunError(f"the gradient of update {self._schedule.num_steps} is not finite; try a lower --optim.lr")
        self._optimizer.zero_grad()
        return {"grad_norm": float(grad_norm), "lr": float(self._schedule.get_lr({}))}

    def state(self) -> list[Tensor]:
        """The large tensors that only `step` uses: Adam's moments, and the fp32 masters of bf16 weights."""
        tensors = []
        for part in self._optimizer.chained_optimizers:
            tensors += [master for group in part.shard_fp32_from_float16_groups for master in group]
            tensors += [entry[name] for entry in part.optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
        return tensors
