"""The Megatron-Core model and optimizer. Nothing outside this package imports Megatron or Bridge."""

from spmd_rl.compat import in_order
from spmd_rl.compat.quick_imports import importing_quickly

in_order.before_megatron()

with importing_quickly():
    from spmd_rl.trainer.megatron.groups import connect
    from spmd_rl.trainer.megatron.model import FrozenModel, MegatronModel
    from spmd_rl.trainer.megatron.trainer import Trainer
