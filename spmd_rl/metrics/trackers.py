"""Optional copies of the metrics, for Weights & Biases and TensorBoard."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from spmd_rl.batch import Metrics
from spmd_rl.config import RunConfig
from spmd_rl.errors import UsageError

type Tracker = Callable[[int, Metrics], None]


@contextlib.contextmanager
def trackers(config: RunConfig, folder: Path) -> Iterator[list[Tracker]]:
    """Those that the options ask for. Their libraries are imported only then."""
    with contextlib.ExitStack() as stack:
        chosen = [_tensorboard] * config.log.tensorboard + [_wandb] * (config.log.wandb is not None)
        yield [stack.enter_context(tracker(config, folder)) for tracker in chosen]


@contextlib.contextmanager
def _tensorboard(config: RunConfig, folder: Path) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder / "tensorboard")) as writer:

        def write(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield write


@contextlib.contextmanager
def _wandb(config: RunConfig, folder: Path) -> Iterator[Tracker]:
    import wandb

    try:
        run = wandb.init(project=config.log.wandb, name=folder.name, dir=folder, config=dataclasses.asdict(config))
    except wandb.Error as error:
        raise UsageError(f"--log.wandb: {error} (run `wandb login`, or set WANDB_MODE=offline)") from None
    with run:
        yield lambda step, metrics: run.log(metrics, step=step, commit=True)
