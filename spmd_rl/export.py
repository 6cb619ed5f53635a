"""Writes a checkpoint as a Hugging Face folder, whatever layout trained it. It builds no model and needs no GPU.

launch/run export --checkpoint runs/grpo --output-dir my-model
"""

import json
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from spmd_rl.config import ExportConfig, LoraConfig, ModelConfig
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.tokenizer_files import needs_own_code
from spmd_rl.errors import RunError, UsageError
from spmd_rl.model.adapter import by_name
from spmd_rl.model.adapter_files import PEFT_CONFIG, write_peft
from spmd_rl.model.families import find_model
from spmd_rl.model.merge import merge_adapter
from spmd_rl.model.names import SCORE
from spmd_rl.model.pretrained import DTYPES, Pretrained
from spmd_rl.model.read import cast
from spmd_rl.model.write import as_in_files, write_config, write_weights
from spmd_rl.run import cli
from spmd_rl.storage.checkpoints import QUANTIZERS, Checkpoint, Damaged
from spmd_rl.system.terminal import say, with_progress

type NamedTensors = Iterator[tuple[str, Tensor]]  # each is read as it is asked for


@dataclass(frozen=True)
class _Contents:
    weights: NamedTensors
    settings: dict[str, object] = field(default_factory=dict)  # what config.json gains
    documents: dict[str, object] = field(default_factory=dict)  # more JSON files, by their names


def export_model(config: ExportConfig) -> None:
    """Write the folder. This is not collective: under torchrun, the first rank does it all."""
    if os.environ.get("RANK", "0") != "0":
        return
    flags = {"--model.name": "--base" if config.base else "--checkpoint", "--lora.adapter": "--checkpoint"}
    try:
        _export(config)
    except UsageError as error:  # it may begin with the flag by which a training program names the model
        flag, colon, cause = str(error).partition(":")
        raise UsageError(flags.get(flag, flag) + colon + cause) from None


def _export(config: ExportConfig) -> None:
    source = Path(config.checkpoint).expanduser()
    target = Path(config.output_dir).expanduser().absolute()
    checkpoint = Checkpoint.at(source)
    _check_folders(config, source, target, checkpoint)
    if config.base is None:
        model = find_model(ModelConfig(str(source)), checkpoint=checkpoint, is_scorer=None)
    else:
        model = find_model(ModelConfig(config.base), lora=LoraConfig(adapter=str(source)), is_scorer=None)
    if config.weights == "adapter" and model.adapter is None:
        raise UsageError(f"--weights adapter needs a LoRA run, and {config.checkpoint} is none")

    model_files = checkpoint.model_files if checkpoint else model.folder
    partial = target.with_name(f"{target.name}.partial-{os.getpid()}")
    try:
        _write_folder(model, config, model_files, partial)
        partial.rename(target)
    except OSError as error:
        raise RunError(f"could not export {config.checkpoint} to {config.output_dir}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    what = f"step {checkpoint.step}" if checkpoint else source
    say(f"saved     {what} as {config.output_dir}")


def _check_folders(config: ExportConfig, source: Path, target: Path, checkpoint: Checkpoint | None) -> None:
    is_final_model = (source / QUANTIZERS).exists() or (source / PEFT_CONFIG).exists()
    if checkpoint is None and not is_final_model:
        raise UsageError(f"--checkpoint {config.checkpoint} is neither a checkpoint nor a run's folder that has one")
    is_empty_folder = target.is_dir() and not any(target.iterdir())
    if target.exists() and not is_empty_folder:
        raise UsageError(f"--output-dir {config.output_dir} exists and is not an empty folder")
    if checkpoint is None:
        return
    damage = checkpoint.damage("exp_avg")
    if damage:
        say(f"warning: {Damaged(checkpoint.path, damage)}, but only in the optimizer's state; its weights are sound")


def _write_folder(model: Pretrained, config: ExportConfig, model_files: Path, folder: Path) -> None:
    """`model_files` is the folder with the config.json that the weights were trained with."""
    trained_dtype = _read_dtype(model_files)
    if model.adapter is not None and model_files == model.folder and trained_dtype == torch.float16:
        trained_dtype = torch.bfloat16  # that file is the base's own, and does not say how the adapter was trained
    dtype = DTYPES.get(config.dtype, trained_dtype)
    contents = _choose_contents(model, config, trained_dtype, dtype)

    tokenizer = None if needs_own_code(model_files) else Tokenizer(model)
    if model.adapter is not None and tokenizer is not None:
        tokenizer.save(folder)
    else:
        weight_files = shutil.ignore_patterns("*.safetensors*", "pytorch_model*", QUANTIZERS)
        shutil.copytree(model_files, folder, ignore=weight_files)

    if model.adapter is not None and config.weights == "adapter":
        (folder / "config.json").unlink(missing_ok=True)
        factors = {name: cast(name, factor, dtype).clone() for name, factor in by_name(model.adapter.whole())}
        if model.has_score:
            factors[SCORE] = cast(SCORE, model.weights_with_head()[SCORE], dtype)
        write_peft(model, factors, folder)
        return
    stop_ids = tokenizer.stop_ids if tokenizer else []  # an older checkpoint's own files lack some
    write_config(model, folder, stop_ids, dtype)
    settings = json.loads((folder / "config.json").read_bytes()) | contents.settings
    for name, document in {**contents.documents, "config.json": settings}.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    tower = model.trained_tower().transformed(lambda name, weight: cast(name, weight, dtype))
    write_weights(as_in_files(model, contents.weights, tower), folder)


def _read_dtype(model_files: Path) -> torch.dtype:
    settings = json.loads((model_files / "config.json").read_bytes())
    name = settings.get("dtype", settings.get("torch_dtype"))
    return {"float32": torch.float32, "float16": torch.float16}.get(name, torch.bfloat16)


def _choose_contents(
    model: Pretrained, config: ExportConfig, trained_dtype: torch.dtype, dtype: torch.dtype
) -> _Contents:
    stored = with_progress(model.weights_with_head().items(), "exporting")
    if model.quantizers_file is None and config.weights in ("packed", "rounded"):
        raise UsageError(f"--weights {config.weights} needs a quantized run, and {config.checkpoint} is none")
    if model.quantizers_file is None or config.weights == "original":
        weights = ((name, cast(name, weight, dtype)) for name, weight in stored)
        if model.adapter is None:
            return _Contents(weights)
        factors = {name: cast(name, factor, dtype) for name, factor in by_name(model.adapter.whole())}
        return _Contents(merge_adapter(weights, factors, model.adapter.scale))

    with warnings.catch_warnings(action="ignore"):  # ModelOpt's and Megatron's, of parts that an export does not use
        from spmd_rl.quant.packed import pack_weights, quantization_settings  # noqa: PLC0415 - these import ModelOpt
        from spmd_rl.quant.quantizers import Quantizers  # noqa: PLC0415

    quantizers = Quantizers.load(model.quantizers_file, model, torch.device("cpu"))

    def read_unrounded() -> NamedTensors:
        for name, weight in stored:
            if quantizers.site_of(name):  # training rounded it from the type of the model's tensors, not from fp32
                yield name, cast(name, weight, trained_dtype)
            else:
                yield name, cast(name, weight, dtype)

    def read_rounded() -> NamedTensors:
        for name, weight in read_unrounded():
            yield name, cast(name, quantizers.round_if_quantized(name, weight), dtype)

    if config.weights == "rounded":
        return _Contents(read_rounded())
    for_modelopt, for_vllm = quantization_settings(quantizers.scheme, model)
    return _Contents(
        pack_weights(read_unrounded(), quantizers),
        settings={"quantization_config": for_vllm},
        documents={"hf_quant_config.json": for_modelopt},
    )


export = export_model

if __name__ == "__main__":
    cli.run(lambda: export_model(cli.parse_export(sys.argv[1:])))
