"""The Megatron-Core trainer. Nothing outside this package imports Megatron or Bridge."""

from spmd_rl.compat import bridge_without_te, checkpoint_in_process, megatron_on_cpu, vllm_settings, wgrad_without_apex

vllm_settings.apply()  # first, because Bridge imports vLLM by way of ModelOpt
megatron_on_cpu.apply()
bridge_without_te.apply()
wgrad_without_apex.apply()
checkpoint_in_process.apply()

from spmd_rl.trainer.trainer import FrozenModel, Trainer  # noqa: E402

__all__ = ["FrozenModel", "Trainer"]
