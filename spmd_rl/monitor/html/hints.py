"""The usual troubles of a run, in plain words, each with what to try."""

from collections.abc import Iterator
from statistics import fmean

from spmd_rl.config.quant import WEIGHT_ONLY_FORMATS
from spmd_rl.config.sampling import usual_mismatch
from spmd_rl.monitor.html.history import History

_RECENT = 10  # steps
_MANY_FAILED = 0.25  # of the episodes


def hints(run: History) -> Iterator[str]:
    """Yield all hints for the report."""
    yield from learning_hints(run)
    missing = sum(run.values("reward/missing"))
    if missing:
        timeouts = sum(run.values("reward/timeouts"))
        yield f"{missing:.0f} samples got no reward, and so no training; {timeouts:.0f} timed out (--reward.timeout)."
    missing_in_validation = sum(run.values("val/reward/missing"))
    if missing_in_validation:
        yield f"{missing_in_validation:.0f} samples of the validations got no reward, and count as the lowest."
    skipped = sum(run.values("skipped_updates"))
    if skipped:
        yield f"{skipped:.0f} updates were skipped because their gradient was not finite. Lower --optim.lr."
    if run.unreadable:
        yield f"{run.unreadable} lines of this run's files could not be read, and are left out."


def learning_hints(run: History) -> Iterator[str]:
    """Yield the hints for troubles that no single step shows."""
    yield from _check_learning_rate(run)
    yield from _check_failed_episodes(run)
    yield from _check_signal(run)
    yield from _check_truncation(run)
    yield from _check_mismatch(run)
    yield from _check_entropy(run)
    yield from _check_validation(run)


def _recent_mean(run: History, name: str) -> float:
    values = run.values(name)[-_RECENT:]
    return fmean(values) if values else 0.0


def _check_learning_rate(run: History) -> Iterator[str]:
    learning_rates = run.series("lr")
    idle_steps = [step for step, lr in learning_rates if lr == 0]
    only_last_is_idle = idle_steps == [run.options.get("--steps")] and len(learning_rates) > 1
    is_end_of_decay = only_last_is_idle and bool(run.options.get("--optim.lr"))
    if idle_steps and not is_end_of_decay:
        yield (
            "The learning rate is 0, so these steps train nothing. If a decay has ended, move its end by "
            "--optim.decay-updates, which counts every update of a step, or set --optim.min-lr."
        )


def _check_failed_episodes(run: History) -> Iterator[str]:
    failed = _recent_mean(run, "env/failed")
    if failed >= _MANY_FAILED:
        yield (
            f"{failed:.0%} of the recent episodes have failed: they raised an exception, or met a limit, timed out or "
            "died with no reward of their own. Read their samples, or raise --env.max-turns, --rollout.max-new-tokens "
            "or --env.timeout."
        )


def _check_signal(run: History) -> Iterator[str]:
    share = _recent_mean(run, "reward/no_signal")
    if share < 0.9:
        return
    advice = "If it is the highest, the model needs harder rows."
    if _recent_mean(run, "env/failed") >= _MANY_FAILED or _recent_mean(run, "reward/missing"):
        advice = "Samples that all fail, or that get no reward, make such groups too."
    yield (
        f"All rewards are equal within {share:.0%} of the recent groups, at {_recent_mean(run, 'reward/mean'):.3g}. "
        "Such a group teaches nothing. If that is the lowest reward, read the samples: the reward may not "
        f"find the answer, or the task may be too hard. {advice}"
    )


def _check_truncation(run: History) -> Iterator[str]:
    # A model often learns in its first steps to end in time.
    is_early = run.steps < min(_RECENT, run.options.get("--steps") or 0)
    tolerated = 0.9 if is_early else 0.5
    share = _recent_mean(run, "completion/truncated")
    if share > tolerated:
        yield (
            f"Most samples are cut off: {share:.0%} of the recent ones reach the limit before they end. "
            "Raise --rollout.max-new-tokens, or ask for shorter answers."
        )


def _check_mismatch(run: History) -> Iterator[str]:
    errors = run.values("mismatch/mult_prob_error")
    if not errors:
        return
    third = max(len(errors) // 3, 1)
    first = fmean(errors[:third])
    last = fmean(errors[-third:])
    # A ModelOpt recipe may quantize inputs too, so it counts as a format that does.
    quantizes_inputs = run.options.get("--quant.format") not in (None, *WEIGHT_ONLY_FORMATS)
    usual = usual_mismatch(run.options.get("--rollout.kv-dtype"), run.options.get("--train.products"), quantizes_inputs)
    if last > 1.01 and last - 1 > 2 * (first - 1):
        yield (
            f"The mismatch between trainer and generator is rising, from {first:.4g} to {last:.4g}, where 1 is "
            "agreement. That often comes before a collapse. Lower --optim.lr, or set --loss.importance-mode mask."
        )
    elif last > (run.options.get("--mismatch.warn") or usual):
        yield f"The mismatch between trainer and generator is high: {last:.4g}, where 1 is agreement."


def _check_entropy(run: History) -> Iterator[str]:
    entropies = run.values("entropy")
    if not entropies or run.algorithm not in ("grpo", "ppo"):
        return
    recent = _recent_mean(run, "entropy")
    if recent < entropies[0] / 10:
        yield (
            f"Entropy has fallen from {entropies[0]:.3g} to {recent:.3g}, so the model hardly explores any "
            "more. Try a lower --optim.lr, a higher --loss.clip-high, or --loss.entropy-coef."
        )


def _check_validation(run: History) -> Iterator[str]:
    rewards = run.series("val/reward")
    if len(rewards) <= 2:
        return
    best = max(rewards, key=lambda reading: reading.value)
    latest = rewards[-1]
    if latest.value < best.value - 0.2 * abs(best.value):
        yield (
            f"Validation reward was {best.value:.3g} at step {best.step}, and is {latest.value:.3g} now. "
            "--checkpoint.best val/reward keeps the best step."
        )
