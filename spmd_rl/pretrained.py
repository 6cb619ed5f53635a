"""A Hugging Face checkpoint: its files, and whether we can train it. Nothing here builds a model."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from transformers import AutoConfig, PreTrainedConfig

from spmd_rl.checkpoints import Checkpoint
from spmd_rl.config import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.weights import StoredWeights

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SOFT_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
_WEIGHT_FILES = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_VOCAB_MULTIPLE = 64  # vLLM's padding, which the trainer must copy in order to share the embeddings


def local_folder(name: str, flag: str, weights: str | None = None) -> Path:
    """`name` if it is a folder, or else the Hub's cache of that repository, with its small files or its `weights`."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")):
        raise UsageError(f"{flag}: {name} is not a folder")
    try:
        with contextlib.nullcontext() if weights else disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=weights or _SMALL_FILES))
    except Exception as error:  # the Hub client raises its own, its HTTP library's and the system's
        raise UsageError(f"{flag}: {name} is not a folder, and the Hub did not supply it: {error}") from None


@dataclass(frozen=True)
class Pretrained:
    """A checkpoint of a supported architecture."""

    options: ModelConfig
    folder: Path
    config: PreTrainedConfig
    role: str = "model"  # the section of the options that names it
    checkpoint: Checkpoint | None = None  # if it is one of ours

    @classmethod
    def find(cls, options: ModelConfig, role: str = "model") -> Self:
        """Read the configuration, and refuse what we would compute wrongly. Weights are fetched on first use."""
        folder = local_folder(options.name, flag := f"--{role}.name")
        if (checkpoint := None if (folder / "config.json").exists() else Checkpoint.at(folder)) is not None:
            folder = checkpoint.model_files
        try:
            model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
            if model_type not in _ARCHITECTURES:
                raise ValueError(f"its model type is {model_type!r}; supported are {', '.join(_ARCHITECTURES)}")
            config = AutoConfig.from_pretrained(folder)
        except Exception as error:
            raise UsageError(f"{flag}: cannot use the config.json of {options.name}: {error}") from None
        config.architectures = config.architectures or [_ARCHITECTURES[model_type]]
        model = cls(options, folder, config, role, checkpoint)
        if features := list(model._unsupported()):
            raise UsageError(f"{flag}: {options.name} has what is not supported: {'; '.join(features)}")
        if options.router_aux_coef and not model.experts:
            raise UsageError(f"--model.router-aux-coef needs a model with experts, and {options.name} has none")
        return model

    @property
    def flag(self) -> str:
        return f"--{self.role}.name"

    @property
    def dtype(self) -> torch.dtype:
        choice = self.options.dtype
        return torch.bfloat16 if choice == "bf16" or (choice == "auto" and torch.cuda.is_available()) else torch.float32

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    @property
    def experts(self) -> int:
        """In each layer; 0 for a dense model."""
        return self.config.num_experts if self.config.model_type == "qwen3_moe" else 0

    @property
    def mlp_width(self) -> int:
        """Of the MLP, or of one expert."""
        return self.config.moe_intermediate_size if self.experts else self.config.intermediate_size

    @property
    def rope(self) -> dict[str, Any]:
        return self.config.rope_parameters

    @property
    def padded_vocab_size(self) -> int:
        return -(-self.config.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    @property
    def context_length(self) -> int:
        if self.rope["rope_type"] == "yarn":
            return int(self.rope["original_max_position_embeddings"] * self.rope["factor"])
        return self.config.max_position_embeddings

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be; none for random weights."""
        if self.options.random_init:
            return []
        if self.checkpoint is not None:
            return sorted(self.checkpoint.state.glob("*.distcp"))
        for whole, pattern in _WEIGHT_FILES.items():
            index, names, folder = self.folder / f"{whole}.index.json", [whole], self.folder
            if not (folder / whole).exists() and index.exists():
                names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            if not all((folder / name).exists() for name in names):
                folder = local_folder(self.options.name, self.flag, pattern)
            missing = [name for name in names if not (folder / name).exists()]
            if not missing:
                return [folder / name for name in names]
            if missing != names:
                raise UsageError(f"{self.flag}: {self.options.name} lacks {', '.join(missing)}")
        raise UsageError(
            f"{self.flag}: {self.options.name} has no weights; --{self.role}.random-init makes random ones"
        )

    def weights(self) -> StoredWeights:
        """Fetches them, and refuses a file that is cut short."""
        try:
            if self.checkpoint is not None:
                return StoredWeights.of_checkpoint(self.checkpoint.state)
            return StoredWeights.of_files(self.weight_files)
        except OSError as error:
            raise UsageError(f"{self.flag}: {error}") from None

    def fingerprint(self) -> str:
        """Tells checkpoints apart wherever they lie, by the configuration and a sample of each weight file."""
        settings = json.loads((self.folder / "config.json").read_bytes())
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for path in self.weight_files:
            with path.open("rb") as file:
                for eighth in range(8):
                    file.seek(path.stat().st_size * eighth // 8)
                    digest.update(file.read(2**16))
        return digest.hexdigest()

    def _unsupported(self) -> Iterator[str]:
        config = self.config
        if config.architectures != [_ARCHITECTURES[config.model_type]]:
            yield f"the architecture {config.architectures}"
        if getattr(config, "quantization_config", None):
            yield "quantized weights"
        window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
        if "sliding_attention" in kinds if kinds else window:
            yield "sliding-window attention"
        yield from (name for name in _SOFT_CAPS if getattr(config, name, None))
        if self.experts and (config.mlp_only_layers or config.decoder_sparse_step != 1):
            yield "dense layers among the MoE layers (mlp_only_layers, decoder_sparse_step)"
        if self.rope["rope_type"] not in _ROPE_TYPES:
            yield f"RoPE of type {self.rope['rope_type']!r}"
        if self.rope.get("partial_rotary_factor", 1) != 1:
            yield "partial_rotary_factor"
        if config.hidden_act != "silu":
            yield f"the activation {config.hidden_act!r}"
        if config.model_type != "qwen2":
            yield from (name for name in ("attention_bias", "mlp_bias") if getattr(config, name, False))
