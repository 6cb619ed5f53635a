"""One file for each family of models, with all that is particular to it. Nothing else asks which family it has.
A subclass of `Pretrained` that names its `model_type` is a family from the moment that it is imported."""

import importlib
import json
import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import AutoConfig, PreTrainedConfig

from spmd_rl.config import LoraConfig, ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.adapter_files import PEFT_CONFIG, StoredAdapter, stored_adapter
from spmd_rl.model.pretrained import FAMILIES, Pretrained, flag_of, has_model_weights, local_folder
from spmd_rl.model.targets import choose_adapter
from spmd_rl.storage.checkpoints import Checkpoint
from spmd_rl.storage.integrity import VOCABULARY_FILES
from spmd_rl.storage.kept import find_kept_base

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")


@dataclass(frozen=True)
class _Source:
    """What the name of a model stands for."""

    folder: Path
    checkpoint: Checkpoint | None = None  # if the folder is one of our checkpoints
    adapter: StoredAdapter | None = None  # if the folder holds an adapter, and no model


def find_model(
    options: ModelConfig,
    role: str = "model",
    checkpoint: Checkpoint | None = None,
    lora: LoraConfig | None = None,
    is_scorer: bool | None = False,
) -> Pretrained:
    """Read the configuration, and refuse what we would compute wrongly. Weights are fetched on first use.

    The name of an adapter stands for its base with that adapter. `is_scorer` gives a model of any role a score head;
    with None, it has one if it was stored with one.
    """
    flag = flag_of(role)
    lora = lora or LoraConfig()
    source = _find_source(options.name, flag, checkpoint, options.revision)
    start = source.adapter  # the adapter that training starts from
    if start is not None:
        if lora.adapter:
            raise UsageError(f"{flag} {options.name} is an adapter already, and --lora.adapter would be a second")
        options, source = _find_base(start, options)
    else:
        _refuse_model_with_adapter(options.name, flag, source.folder, lora)
        if lora.adapter:
            start = _find_adapter(lora.adapter)

    if start and options.random_init:
        raise UsageError(f"--{role}.random-init would put the adapter {start.name} on other weights than its own")
    if start and options.tokenizer is None and any((start.files / file).exists() for file in VOCABULARY_FILES):
        options = replace(options, tokenizer=str(start.files))  # it may have been trained with another template
    model = _read_model(options, source, role, is_scorer, start is not None and start.has_score_head)
    return replace(model, adapter=choose_adapter(model, lora, start.on(model) if start else None))


def _find_source(name: str, flag: str, checkpoint: Checkpoint | None = None, revision: str | None = None) -> _Source:
    folder = local_folder(name, flag, revision=revision)
    has_adapter = (folder / PEFT_CONFIG).exists()
    if checkpoint is None and (folder / "config.json").exists():
        # Some trainers save the base's config.json beside an adapter.
        is_model = not has_adapter or has_model_weights(name, flag, folder, revision)
        if is_model:
            return _Source(folder)
    if revision and has_adapter:
        raise UsageError(f"--model.revision is for a whole model, and {name} is an adapter; download that first")
    checkpoint = checkpoint or Checkpoint.at(folder)
    return _Source(folder, checkpoint, stored_adapter(name, flag, folder, checkpoint))


def _refuse_model_with_adapter(name: str, flag: str, folder: Path, lora: LoraConfig) -> None:
    """Nothing in such a folder says whether the adapter is merged into the weights beside it, so the user must."""
    if not (folder / PEFT_CONFIG).exists():
        return
    if lora.adapter and local_folder(lora.adapter, "--lora.adapter").samefile(folder):
        return
    raise UsageError(
        f"{flag}: {name} holds both a whole model and an adapter, which may or may not be merged into it. "
        f"For the model alone, name a copy of the folder without {PEFT_CONFIG}. For the model with the adapter, "
        f"name the folder twice: with --model.name and --lora.adapter, or with an export's --base and --checkpoint"
    )


def _find_adapter(name: str) -> StoredAdapter:
    flag = "--lora.adapter"
    folder = local_folder(name, flag)
    adapter = stored_adapter(name, flag, folder, Checkpoint.at(folder))
    if adapter is None:
        raise UsageError(f"{flag} {name} is neither PEFT's folder nor a checkpoint of a LoRA run")
    return adapter


def _find_base(adapter: StoredAdapter, options: ModelConfig) -> tuple[ModelConfig, _Source]:
    """Return the options that name the adapter's own base, and where that base lies."""
    try:
        name = _locate_base(adapter)
        revision = None if Path(name).expanduser().is_dir() else adapter.revision  # PEFT ignores it for a folder too
        base = _find_source(name, "its base", revision=revision)
        if base.adapter is not None:
            raise UsageError(f"its base {name} is an adapter too")
    except UsageError as error:
        raise UsageError(
            f"{adapter.flag}: {adapter.name} is an adapter, but {error}. To train on, name the base with "
            "--model.name and the adapter with --lora.adapter; to export, name the base with --base"
        ) from None
    return replace(options, name=name, revision=revision), base


def _locate_base(adapter: StoredAdapter) -> str:
    """Return the name that the adapter gives its base, or if that folder is gone, the base that its run keeps."""
    if not isinstance(adapter.base, str) or not adapter.base:
        raise UsageError("it names no base model")
    if adapter.record is None or Path(adapter.base).is_dir():
        return adapter.base
    return str(find_kept_base(adapter.checkpoint or adapter.files) or adapter.base)


def _read_model(
    options: ModelConfig, source: _Source, role: str, is_scorer: bool | None, adapter_has_head: bool
) -> Pretrained:
    """Return the model as an instance of its family."""
    flag = flag_of(role)
    folder = source.checkpoint.model_files if source.checkpoint else source.folder
    try:
        settings = json.loads((folder / "config.json").read_bytes())
        model_type = settings.get("model_type")
        if "index_topk" in settings:
            raise ValueError("it has sparse attention (index_topk), which is not supported")
        if model_type not in FAMILIES:
            raise ValueError(f"its model type is {model_type!r}; supported are {', '.join(FAMILIES)}")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"{flag}: cannot use the config.json of {options.name}: {error}") from None
    family = FAMILIES[model_type]
    text_config = config.get_text_config()
    if family.is_tied_by_whole_config:
        text_config.tie_word_embeddings = config.tie_word_embeddings
    model = family(text_config, options, folder, role, source.checkpoint)
    if is_scorer is None:
        is_scorer = adapter_has_head or model.is_stored_as_classifier
    model = replace(model, is_scorer=is_scorer)
    _refuse_unsupported(model, config, adapter_has_head)
    _refuse_router_options_without_experts(model)
    if model.overflows_fp16 and options.dtype == "fp16":
        raise UsageError(model.describe_overflow())
    return model


def _refuse_unsupported(model: Pretrained, config: PreTrainedConfig, adapter_has_head: bool) -> None:
    """`config` is the complete configuration, of which the model holds only the text model's."""
    architectures = config.architectures or []
    is_classifier = model.has_score and model.is_stored_as_classifier
    has_one_label = is_classifier and config.num_labels == 1
    needs_stored_head = model.role == "reward" and not adapter_has_head
    if (is_classifier or needs_stored_head) and not has_one_label:
        raise UsageError(f"{model.flag}: {model.options.name} is no sequence-classification model with one label")

    features = []
    usual_architecture = model.whole_architecture or model.architecture
    if architectures and architectures != [usual_architecture] and not is_classifier:
        features.append(f"the architecture {architectures}")
    features.extend(model.unsupported())
    if features:
        raise UsageError(f"{model.flag}: {model.options.name} has what is not supported: {'; '.join(features)}")


def _refuse_router_options_without_experts(model: Pretrained) -> None:
    options = model.options
    if (options.router_aux_coef or options.router_replay) and not model.experts:
        flag = "--model.router-replay" if options.router_replay else "--model.router-aux-coef"
        raise UsageError(f"{flag} needs a model with experts, and {options.name} has none")
