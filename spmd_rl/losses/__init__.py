"""The losses, in plain torch."""

from spmd_rl.losses.base import Loss, LossInput, mismatch_terms
from spmd_rl.losses.distillation import DistillationLoss
from spmd_rl.losses.policy import Experience, PolicyLoss, kl_estimate
from spmd_rl.losses.supervised import LikelihoodLoss, PreferenceLoss
