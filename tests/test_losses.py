"""Advantages and the policy loss, against hand arithmetic and NeMo-RL's published test values."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl.advantages import group_advantages
from spmd_rl.batch import Batch, Sequence
from spmd_rl.config import AdvantageConfig, LossConfig
from spmd_rl.losses import Experience, LossInput, PolicyLoss, kl_estimate

NAN = math.nan
UNSCALED, LEAVE_ONE_OUT = AdvantageConfig(scale="none"), AdvantageConfig("leave-one-out", "none")
ALL_KINDS = [AdvantageConfig(), AdvantageConfig("leave-one-out"), UNSCALED, LEAVE_ONE_OUT]


@pytest.mark.parametrize("config", ALL_KINDS)
def test_rounding_and_missing_rewards_make_no_advantage(config):
    for rewards in ([0.35] * 8, [1, NAN, 1, 1], [NAN, NAN], [NAN, 3], [0.1 + 0.2, 0.3], [0, 0]):
        assert not group_advantages([rewards], config).any()
    assert np.abs(group_advantages([[0.95] * 7 + [0.35]], config)).max() < 3


def test_advantages_by_hand():
    assert group_advantages([[1, NAN, 0]], UNSCALED).tolist() == [[0.5, 0, -0.5]]
    assert ([1, 2, 3] - group_advantages([[1, 2, 3]], LEAVE_ONE_OUT)).tolist() == [[2.5, 2, 1.5]]
    np.testing.assert_allclose(
        group_advantages([[1, 2, 3], [10, 30, 20]], AdvantageConfig()), [[-1, 0, 1], [-1, 1, 0]], 1e-5
    )


@given(st.lists(st.integers(-5, 5) | st.just(NAN), min_size=2, max_size=9), st.sampled_from(ALL_KINDS))
def test_advantages_sum_to_zero_keep_the_order_and_ignore_a_shift(rewards, config):
    rewards = np.array([rewards], float)
    advantages = group_advantages(rewards, config)
    assert advantages.sum() == pytest.approx(0, abs=1e-9)
    assert (np.diff(advantages[0, np.argsort(rewards[0])][: np.isfinite(rewards).sum()]) >= 0).all()
    np.testing.assert_allclose(group_advantages(rewards + 7, config), advantages, atol=1e-9)


def evaluate(config, advantages, current, old=None, sampled=None, reference=None, lengths=None):
    """The loss's terms and its gradient, with each sequence as a micro-batch of its own."""
    batch = Batch(tuple(Sequence.of([0], [0] * length) for length in lengths or [1] * len(current)))
    current = torch.tensor(current, requires_grad=True)
    old, reference = (None if values is None else torch.tensor(values) for values in (old, reference))
    sampled = torch.tensor(sampled) if sampled else current.detach() if old is None else old
    loss, totals = PolicyLoss(Experience(batch, torch.tensor(advantages), sampled, old, reference), config), {}
    for i in range(len(batch)):
        at = torch.from_numpy(batch.token_indices([i]))
        terms = loss(LossInput(current[at], torch.ones(len(at)), torch.ones(len(at), 0), at, torch.tensor([i]), at * 0))
        terms["loss"].backward()
        totals = {name: totals.get(name, 0) + value.item() for name, value in terms.items()}
    return totals, current.grad.tolist()


S = {
    "advantages": [1.0, -1, 2],
    "old": [-1.0, -1, -1],
    "current": [-1.69315, -1, -0.59453],
    "sampled": [-0.5, -1.5, -0.8],
}


def test_the_clipped_loss_and_its_truncated_importance_weights_give_the_reference_values():
    terms, gradient = evaluate(LossConfig(importance_cap=None), **S)
    assert terms["loss"] == pytest.approx(-0.6333, rel=1e-3)
    assert terms["clip_fraction"] == pytest.approx(1 / 3)
    assert gradient == pytest.approx([-0.5 / 3, 1 / 3, 0], rel=1e-3)
    assert evaluate(LossConfig(importance_cap=0.8), **S)[0]["loss"] == pytest.approx(-0.4744, rel=1e-3)


def test_the_two_clip_bounds_are_separate():
    ratios = [math.log(0.5), math.log(2)]
    terms, gradient = evaluate(LossConfig(clip_low=0.1, clip_high=0.4), [-1.0, 1], ratios, old=[0.0, 0])
    assert (terms["loss"], gradient) == (pytest.approx((0.9 - 1.4) / 2), [0, 0])


def test_mismatch_follows_its_definition():
    terms, _ = evaluate(LossConfig(), **S)
    gaps = np.array([-0.5, 0.5, -0.2])
    assert terms["mismatch/mult_prob_error"] == pytest.approx(np.exp(abs(gaps)).mean())
    assert terms["mismatch/kl"] == pytest.approx((np.exp(gaps) - 1 - gaps).mean())


def test_one_freak_token_shows_in_the_mismatch_but_would_not_stop_the_run():
    terms, _ = evaluate(LossConfig(), [1.0], [-31.0] + [-1.0] * 999, sampled=[-1.0] * 1000, lengths=[1000])
    assert terms["mismatch/mult_prob_error"] > 1e9
    assert terms["mismatch/capped_prob_error"] < 1.2


def test_the_loss_is_a_mean_over_tokens_not_over_sequences():
    terms, _ = evaluate(LossConfig(), [-4.0, 0], [-1.0] * 4, lengths=[1, 3])
    assert terms["loss"] == 1.0


def test_the_kl_estimate_gives_the_reference_values():
    estimate = kl_estimate(torch.full((3,), -1.0), torch.tensor([0.0, -15, -30]))
    assert estimate.tolist() == pytest.approx([0.7183, 13, 28], rel=1e-3)


def test_huge_gaps_leave_the_gradient_finite_and_pointing_at_the_reference():
    terms, gradient = evaluate(
        LossConfig(kl_coef=0.1), [0.0, -1], [-101.0, -1], old=[-101.0, -101], reference=[-1.0, -1]
    )
    assert all(map(math.isfinite, [terms["loss"], *gradient]))
    assert gradient[0] < 0


def test_splitting_keeps_each_tokens_values_with_its_sequence():
    batch = Batch(tuple(Sequence.of([0], [i] * length) for i, length in enumerate([2, 1, 3, 1, 2])))
    owners = np.repeat(np.arange(5), [2, 1, 3, 1, 2])
    whole = Experience.of(batch, np.arange(5), owners, torch.device("cpu"))
    parts = whole.with_old_logprobs(whole.sampled_logprobs + 10).split(2)
    assert [part.advantages.tolist() for part in parts] == [[0, 1, 2], [3, 4]]
    assert [part.old_logprobs.tolist() for part in parts] == [[10, 10, 11, 12, 12, 12], [13, 14, 14]]
    assert [int(sequence.tokens[-1]) for sequence in parts[1].batch.sequences] == [3, 4]
