"""A Hugging Face checkpoint: its files, on the disk or on the Hub."""

import contextlib
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from transformers import AutoConfig, PreTrainedConfig

from spmd_rl.config import ModelConfig
from spmd_rl.config.models import SOURCE_TEACHER
from spmd_rl.errors import UsageError
from spmd_rl.model import block_fp8
from spmd_rl.model.adapter import Adapter
from spmd_rl.model.architecture import Architecture
from spmd_rl.model.merge import merge_weight
from spmd_rl.model.names import HEAD, SCORE, Names
from spmd_rl.model.read import StoredWeights, cast
from spmd_rl.model.vision import TRAINED_TOWER, Vision
from spmd_rl.storage.checkpoints import QUANTIZERS, UNTRAINED, Checkpoint
from spmd_rl.storage.lfs import is_lfs_pointer

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}  # by their names in the options
FAMILIES: dict[str, type["Pretrained"]] = {}  # by their model type
CLASSIFIER_SUFFIX = "ForSequenceClassification"  # of an architecture's name
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
# In each format, the name of a single file of weights, and the pattern of its shards.
_WEIGHT_FILES = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}
_DIGEST_RUNS = 8  # evenly spaced runs of a tensor's values that its digest covers
_DIGEST_RUN_VALUES = 8192


def flag_of(role: str) -> str:
    """Return the flag that names the model of this role."""
    if role.startswith(SOURCE_TEACHER):
        return f"--teacher.by-source (model {role.removeprefix(SOURCE_TEACHER)})"
    return "--reward.model" if role == "reward" else f"--{role}.name"


def local_folder(name: str, flag: str, weights: str | None = None, revision: str | None = None) -> Path:
    """Return `name` if it is a folder, or else the Hub's cache of that repository.

    The cache gets the small files, or the files that match the pattern `weights`.
    """
    path = Path(name).expanduser()
    if path.is_dir() and revision:
        raise UsageError(f"--model.revision is for a model on the Hub, and {name} is a folder")
    if path.is_dir():
        return path
    if path.exists() or name.startswith((".", "/", "~")):
        raise UsageError(f"{flag}: {name} is not a folder")
    shows_progress = weights and sys.stderr.isatty()
    try:
        with contextlib.nullcontext() if shows_progress else disable_progress_bars():
            return Path(snapshot_download(name, revision=revision, allow_patterns=weights or _SMALL_FILES))
    except Exception as error:  # the Hub client raises its own, its HTTP library's and the system's
        raise UsageError(f"{flag}: {name} is not a folder, and the Hub did not supply it: {error}") from None


def has_model_weights(name: str, flag: str, folder: Path, revision: str | None = None) -> bool:
    """Tell whether a folder or repository, whose small files are in `folder`, holds the weights of a whole model."""
    for file in _WEIGHT_FILES:
        if (folder / file).exists() or (folder / f"{file}.index.json").exists():
            return True
    return any((local_folder(name, flag, file, revision) / file).exists() for file in _WEIGHT_FILES)


@dataclass(frozen=True)
class Pretrained(Architecture):
    """Each family derives from this, and `find_model` makes one."""

    options: ModelConfig
    folder: Path
    role: str = "model"  # the section of the options that names it
    checkpoint: Checkpoint | None = None  # if it is one of ours
    adapter: Adapter | None = None  # beside the weights, which are then frozen
    merged_adapter: Adapter | None = None  # added to the weights as they are read
    is_scorer: bool = False  # it has a score head, though its role does not say so

    is_tied_by_whole_config: ClassVar[bool] = False  # the text model's own `tie_word_embeddings` is then ignored

    def __init_subclass__(cls) -> None:
        FAMILIES[cls.model_type] = cls

    @property
    def flag(self) -> str:
        return flag_of(self.role)

    @cached_property
    def whole_config(self) -> PreTrainedConfig:
        """The configuration of the complete model, of which `config` is the text model's."""
        return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    @cached_property
    def vision(self) -> Vision | None:
        """How the model sees, if its family has a vision tower."""
        return None

    @property
    def vllm_config(self) -> dict[str, object]:
        """What the `vllm_class` needs changed in the configuration."""
        changes: dict[str, object] = {}
        if self.is_tied_by_whole_config:
            changes["tie_word_embeddings"] = self.config.tie_word_embeddings
        if self.vision is not None and self.vision.rope_axes:  # the engine's positions have one axis
            rope = self.config.rope_parameters
            changes["rope_parameters"] = {key: rope[key] for key in rope if "mrope" not in key and key != "type"}
        return changes

    @property
    def sees_pictures(self) -> bool:
        """Whether it has a vision tower, and the settings of a processor that prepares pictures for that."""
        return self.vision is not None and any(self.folder.glob("*processor_config.json"))

    @property
    def commit(self) -> str | None:
        """The commit of a model on the Hub, after which the Hub's cache names the folder."""
        is_local = self.checkpoint is not None or self.folder == Path(self.options.name).expanduser()
        return None if is_local else self.folder.name

    @property
    def has_score(self) -> bool:
        """Whether its head gives a token one number, and no logits."""
        return self.is_scorer or self.role in ("critic", "reward")

    @cached_property
    def is_stored_as_classifier(self) -> bool:
        architectures = json.loads((self.folder / "config.json").read_bytes()).get("architectures") or [""]
        return architectures[0].endswith(CLASSIFIER_SUFFIX)

    @property
    def classifier_in_transformers(self) -> str | None:
        """The name of transformers' class for this family with a score head, if it has one."""
        from transformers.models.auto import modeling_auto  # noqa: PLC0415 - only a reward model needs it

        model_type = self.exported_model_type or self.model_type
        return modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)

    @cached_property
    def classifier_pad_id(self) -> int | None:
        """The token that is passed over at a text's end. Without one, transformers scores only one text at a time."""
        generation = self.folder / "generation_config.json"
        if self.config.pad_token_id is not None or self.is_stored_as_classifier or not generation.exists():
            return self.config.pad_token_id
        return json.loads(generation.read_bytes()).get("pad_token_id")

    @property
    def is_tied(self) -> bool:
        return self.config.tie_word_embeddings and not self.has_score

    def names(self, ours: str) -> Names:
        if self.has_score and ours == "output_layer.weight":
            return Names("none", SCORE, (SCORE,))
        return super().names(ours)

    @property
    def dtype(self) -> torch.dtype:
        if self.options.dtype != "auto":
            return DTYPES[self.options.dtype]
        return torch.bfloat16 if torch.cuda.is_available() else torch.float32

    def describe_overflow(self) -> str:
        return (
            f"{self.flag}: the activations of {self.options.name} overflow fp16, whose largest number is 65,504; "
            "use --model.dtype bf16"
        )

    def unsupported(self) -> Iterator[str]:
        quantization = self._quantization
        is_unpacked = block_fp8.block_shape(quantization) or quantization.get("quant_method", "") == self.unpacks
        if quantization and not is_unpacked:
            yield "quantized weights"
        yield from super().unsupported()

    @property
    def _quantization(self) -> dict[str, object]:
        """How the files' weights are quantized. A model with a vision tower may say so for the whole."""
        for config in (self.config, self.whole_config):
            if getattr(config, "quantization_config", None):
                return config.quantization_config
        return {}

    def _open(self, files: list[Path]) -> StoredWeights:
        stored = StoredWeights.of_files(files)
        block = block_fp8.block_shape(self._quantization)
        if block is None:
            return stored
        return block_fp8.unpacked(stored, block, f"{self.flag}: {self.options.name}")

    @property
    def quantizers_file(self) -> Path | None:
        """The file of quantizers, if a quantized run wrote this model."""
        if self.adapter is not None:  # which was trained on the unrounded weights
            return None
        folder = self.checkpoint.state if self.checkpoint else self.folder
        file = folder / QUANTIZERS
        return file if file.exists() else None

    @property
    def has_weights_on_disk(self) -> bool:
        """Whether it has stored weights, and reading them needs no download."""
        if self.options.random_init:
            return False
        if self.checkpoint is not None:
            return True
        for single_file in _WEIGHT_FILES:
            files = [self.folder / name for name in self._list_shards(single_file)]
            if all(file.exists() and not is_lfs_pointer(file) for file in files):
                return True
            if not Path(self.options.name).expanduser().is_dir():  # the Hub may have this form, which comes first
                break
        return False

    def _list_shards(self, single_file: str) -> list[str]:
        """Name the files that stand in the place of this one, or else itself."""
        index = self.folder / f"{single_file}.index.json"
        if (self.folder / single_file).exists() or not index.exists():
            return [single_file]
        try:
            return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError) as error:
            raise UsageError(f"{self.flag}: {index} is damaged ({error!r})") from None

    @cached_property
    def weight_files(self) -> list[Path]:
        """The files that hold the weights, downloaded if need be; none for random weights."""
        if self.options.random_init:
            return []
        if self.checkpoint is not None:
            return sorted(self.checkpoint.state.glob("*.distcp"))
        for single_file, pattern in _WEIGHT_FILES.items():
            folder = self.folder
            names = self._list_shards(single_file)
            if not all((folder / name).exists() for name in names):
                folder = local_folder(self.options.name, self.flag, pattern, self.commit)
            missing = [name for name in names if not (folder / name).exists()]
            if not missing:
                return [folder / name for name in names]
            if missing != names:
                raise UsageError(f"{self.flag}: {self.options.name} lacks {', '.join(missing)}")
        raise UsageError(
            f"{self.flag}: {self.options.name} has no weights; --{self.role}.random-init makes random ones"
        )

    def weights(self) -> StoredWeights:
        """Return the text model's weights. Fetches them, and refuses a file that is cut short."""
        stored = self._stored_weights()
        adapter = self.merged_adapter
        if adapter is None:
            return stored

        def merge(name: str, weight: torch.Tensor) -> torch.Tensor:
            return merge_weight(name, cast(name, weight, self.dtype), adapter.stored or {}, adapter.scale)

        return stored.transformed(merge)

    def check_weights(self) -> None:
        """Fetch the weights and check their files, also for the tensors that only a save or an export will read."""
        self.weights()
        block = block_fp8.block_shape(self._quantization)
        if block is not None and self.checkpoint is None:
            block_fp8.check_scales(
                StoredWeights.of_files(self.weight_files), block, f"{self.flag}: {self.options.name}"
            )

    def weights_with_head(self) -> StoredWeights:
        """Return `weights`, but for a model with a score head, with that in the place of the language model's.

        The head is its adapter's, or else the stored one. A model that is to learn a new one starts from zeros.
        """
        weights = self.weights()
        if not self.has_score:
            return weights
        if self.embedding in weights:  # or the head is the only copy of a tied embedding
            weights = weights.chosen(lambda name: name != HEAD)
        adapter = self.merged_adapter or self.adapter  # one on top of a merged one is new, and has no head
        head = adapter.score_head if adapter else None
        if head is None and SCORE not in weights and self.role != "reward":
            head = torch.zeros(1, self.config.hidden_size)
        if head is None:
            return weights
        return weights | StoredWeights({SCORE: head.clone})

    def with_adapter_merged(self) -> Self:
        """Return the model that a run starts from as plain weights, all of which can train."""
        if self.adapter is None or self.adapter.stored is None:  # a new adapter changes nothing
            return replace(self, adapter=None)
        return replace(self, adapter=None, merged_adapter=self.adapter)

    def _stored_weights(self) -> StoredWeights:
        with self._reading():
            if self.checkpoint is not None:
                stored = StoredWeights.of_checkpoint(self.checkpoint.state)
                return stored.chosen(lambda name: not name.startswith(TRAINED_TOWER))
            stored = self._open(self.weight_files)
            trained = stored.chosen(lambda name: not name.startswith(self.untrained_prefixes))
        return self.from_files(trained)

    def untrained(self) -> StoredWeights:
        """Return the tensors outside the text model, such as a vision tower's, under their names in the files."""
        with self._reading():
            files = list(self.checkpoint.state.glob(UNTRAINED)) if self.checkpoint else self.weight_files
            return self._open(files).chosen(lambda name: name.startswith(self.untrained_prefixes))

    def trained_tower(self) -> StoredWeights:
        """Return the vision tower's weights, in fp32, if this is a checkpoint of a run that trained them."""
        vision = self.vision
        if vision is None or self.checkpoint is None:
            return StoredWeights({})
        with self._reading():
            stored = StoredWeights.of_checkpoint(self.checkpoint.state)
        flat = stored.chosen(lambda name: name.startswith(TRAINED_TOWER))
        flat = flat.renamed(lambda name: name.removeprefix(TRAINED_TOWER))
        return flat.transformed(lambda name, values: values.view(vision.shapes[name]))

    def tower_weights(self) -> StoredWeights:
        """Return the vision tower's weights under its own names."""
        assert self.vision is not None
        return self.trained_tower() or self.vision.from_files(self.untrained())

    def beside_text_model(self, tower: StoredWeights | None = None) -> StoredWeights:
        """Return what the model's files hold beside the text model. The weights of a `tower` replace the stored one."""
        vision = self.vision
        tower = tower or self.trained_tower()
        if vision is None or not tower:
            return self.untrained()
        return self.untrained().chosen(lambda name: not vision.is_in_tower(name)) | vision.to_files(tower)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"{self.flag}: {error}") from None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the configuration and of a sample of each weight file, which is the same wherever they lie."""
        settings = json.loads((self.folder / "config.json").read_bytes())
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        for path in self.weight_files:
            with path.open("rb") as file:
                for eighth in range(8):
                    file.seek(path.stat().st_size * eighth // 8)
                    digest.update(file.read(2**16))
        return digest.hexdigest()

    @cached_property
    def weights_fingerprint(self) -> str:
        """A hash of a sample of every tensor, since a merged adapter changes only a few.

        Our own checkpoints differ in all tensors, so `fingerprint` is enough for them.
        """
        digest = hashlib.sha256()
        weights: Mapping[str, torch.Tensor] = self.weights() if self.checkpoint is None else {}
        if weights and self.merged_adapter is None and block_fp8.block_shape(self._quantization):
            weights = StoredWeights.of_files(self.weight_files)  # since applying the scales would read every value
        for name in sorted(weights):
            values = weights[name].reshape(-1)
            sample = torch.cat([values[len(values) * part // 4 :][:256] for part in range(4)])
            digest.update(name.encode() + sample.float().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def weights_digest(self) -> str:
        """What an adapter knows its base by: a sample of every tensor's values, whatever files or type hold them."""
        digest = hashlib.sha256()
        weights = self.weights()
        for name in sorted(weights):
            if name.endswith("inv_freq") or (name == HEAD and self.config.tie_word_embeddings):  # a copy may lack it
                continue
            digest.update(name.encode())
            with self._reading():
                values = weights[name].reshape(-1)
            for run in values.tensor_split(_DIGEST_RUNS):
                digest.update(run[:_DIGEST_RUN_VALUES].float().numpy().tobytes())
        return digest.hexdigest()
