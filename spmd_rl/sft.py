"""Supervised fine-tuning on chats, completions or plain text.

launch/run sft --model.name Qwen/Qwen3-1.7B --data.train chats.jsonl
"""

from typing import TYPE_CHECKING

from spmd_rl.config import SFTConfig
from spmd_rl.run.algorithm import Supervised

if TYPE_CHECKING:
    from spmd_rl.batch import Batch
    from spmd_rl.losses import LikelihoodLoss


class SFT(Supervised):
    name, Config, quick_start = "sft", SFTConfig, "sft-quickstart"

    def loss(self, batch: "Batch") -> "LikelihoodLoss":
        from spmd_rl.losses import LikelihoodLoss

        return LikelihoodLoss(batch)


options, train = SFT.options, SFT.train

if __name__ == "__main__":
    SFT.main()
