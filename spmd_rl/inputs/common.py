"""What the inputs of all programs have in common."""

from dataclasses import dataclass

from spmd_rl.data.dataset import Dataset
from spmd_rl.data.examples import Example
from spmd_rl.data.prompts import Prompt
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.plan.footprint import ExtraModel, Workload
from spmd_rl.quant.scheme import Quantization
from spmd_rl.system.user_code import Sources


@dataclass(frozen=True, kw_only=True)
class ModelInputs:
    """All that a `Session` needs, which is no rows."""

    model: Pretrained  # the policy
    tokenizer: Tokenizer
    extra_models: tuple[ExtraModel, ...]  # all others that the configuration declares
    workload: Workload
    quantization: Quantization | None

    @property
    def quantizes_inputs(self) -> bool:
        """Whether the inputs of some projections are rounded, besides their weights."""
        return self.quantization is not None and bool(self.quantization.scheme.sites("input"))


@dataclass(frozen=True, kw_only=True)
class Inputs[Row](ModelInputs):
    train: Dataset[Row]
    val: Dataset[Row] | None
    user_code: Sources  # the files of the rewards and the environment


type RunInputs = Inputs[Prompt] | Inputs[Example]


def most_picture_tokens[Row](train: Dataset[Row], val: Dataset[Row] | None) -> int:
    """Return the picture tokens of the row that has the most, or 0."""
    return max(max(rows.picture_tokens, default=0) for rows in (train, val or train))


def shortest_rows[Row](train: Dataset[Row], val: Dataset[Row] | None) -> list[Row]:
    """Return the shortest row of each source."""
    rows = []
    for dataset in (train, val or train):
        for indices in dataset.parts.values():
            rows.append(dataset[min(indices, key=dataset.lengths.__getitem__)])
    return rows
