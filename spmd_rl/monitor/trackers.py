"""Optional copies of the metrics, for Weights & Biases and TensorBoard."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from spmd_rl.batch import Metrics
from spmd_rl.errors import UsageError
from spmd_rl.monitor.alerts import Alerts
from spmd_rl.storage.run_folder import Start

type Tracker = Callable[[int, Metrics], None]


@contextlib.contextmanager
def trackers(start: Start, folder: Path) -> Iterator[list[Tracker]]:
    """The alerts, and those that the options ask for. Their libraries are imported only then."""
    with contextlib.ExitStack() as stack:
        chosen = [_tensorboard] * start.config.log.tensorboard + [_wandb] * (start.config.log.wandb is not None)
        yield [Alerts(folder, start.config.steps), *(stack.enter_context(each(start, folder)) for each in chosen)]


@contextlib.contextmanager
def _tensorboard(start: Start, folder: Path) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter  # noqa: PLC0415

    first_step = start.checkpoint.step + 1 if start.checkpoint else 0  # hides what a killed run logged from there on
    with SummaryWriter(str(folder / "tensorboard"), purge_step=first_step) as writer:

        def write(step: int, metrics: Metrics) -> None:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield write


@contextlib.contextmanager
def _wandb(start: Start, folder: Path) -> Iterator[Tracker]:
    import wandb  # noqa: PLC0415

    project, options = start.config.log.wandb, dataclasses.asdict(start.config)
    try:
        run = wandb.init(project=project, name=folder.name, dir=folder, config=options, id=start.run_id, resume="allow")
    except wandb.Error as error:
        raise UsageError(f"--log.wandb: {error} (run `wandb login`, or set WANDB_MODE=offline)") from None
    with run:
        yield lambda step, metrics: run.log(metrics, step=step, commit=True)
