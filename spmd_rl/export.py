"""Writes a checkpoint as a Hugging Face folder, whatever layout trained it. It builds no model and needs no GPU.

launch/run export --checkpoint runs/grpo --output-dir my-model
"""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from spmd_rl.config import ExportConfig, LoraConfig, ModelConfig
from spmd_rl.data.tokenizer import Tokenizer, needs_own_code
from spmd_rl.errors import RunError, UsageError
from spmd_rl.model.adapter import by_name
from spmd_rl.model.adapter_files import PEFT_CONFIG, write_peft
from spmd_rl.model.families import find_model
from spmd_rl.model.merge import merged
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import cast
from spmd_rl.model.write import as_in_files, write_config, write_weights
from spmd_rl.run import cli
from spmd_rl.storage.checkpoints import QUANTIZERS, Checkpoint, Damaged
from spmd_rl.system.terminal import counted, say


def export(config: ExportConfig) -> None:
    """Not collective: under torchrun, the first rank does it all."""
    if os.environ.get("RANK", "0") != "0":
        return
    source, target = Path(config.checkpoint).expanduser(), Path(config.output_dir).expanduser().absolute()
    checkpoint = Checkpoint.at(source)
    if checkpoint is None and not any((source / name).exists() for name in (QUANTIZERS, PEFT_CONFIG)):
        raise UsageError(f"--checkpoint {config.checkpoint} is neither a checkpoint nor a run's folder that has one")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"--output-dir {config.output_dir} exists and is not an empty folder")
    if checkpoint is not None and (cause := checkpoint.damage("exp_avg")):
        say(f"warning: {Damaged(checkpoint.path, cause)}, but only in the optimizer's state; its weights are sound")

    if config.base is None:
        model = find_model(ModelConfig(str(source)), checkpoint=checkpoint)
    else:
        model = find_model(ModelConfig(config.base), lora=LoraConfig(adapter=str(source)))
    if config.weights == "adapter" and model.adapter is None:
        raise UsageError(f"--weights adapter needs a LoRA run, and {config.checkpoint} is none")
    partial = target.with_name(f"{target.name}.partial-{os.getpid()}")
    try:
        _write(model, config, checkpoint.model_files if checkpoint else model.folder, partial)
        partial.rename(target)
    except OSError as error:
        raise RunError(f"could not export {config.checkpoint} to {config.output_dir}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    say(f"saved     {f'step {checkpoint.step}' if checkpoint else source} as {config.output_dir}")


def _write(model: Pretrained, config: ExportConfig, files: Path, folder: Path) -> None:
    """`files` has the configuration that the weights were trained with."""
    source = json.loads((files / "config.json").read_bytes())
    trained = torch.float32 if source.get("dtype", source.get("torch_dtype")) == "float32" else torch.bfloat16
    dtype = {"auto": trained, "bf16": torch.bfloat16, "fp32": torch.float32}[config.dtype]
    weights, documents = _contents(model, config, trained, dtype)
    tokenizer = None if needs_own_code(files) else Tokenizer(model)
    if model.adapter is None or tokenizer is None:
        shutil.copytree(files, folder, ignore=shutil.ignore_patterns("*.safetensors*", "pytorch_model*", QUANTIZERS))
    else:
        tokenizer.save(folder)
    if model.adapter is not None and config.weights == "adapter":
        (folder / "config.json").unlink(missing_ok=True)
        write_peft(model, {name: x.to(dtype, copy=True) for name, x in by_name(model.adapter.whole())}, folder)
        return
    stop_ids = tokenizer.stop_ids if tokenizer else []  # release 4aa353e's checkpoints lack some
    write_config(model, folder, stop_ids, dtype)
    settings = json.loads((folder / "config.json").read_bytes()) | documents.get("config.json", {})
    for name, document in (documents | {"config.json": settings}).items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n")
    write_weights(as_in_files(model, weights), folder)


def _contents(
    model: Pretrained, config: ExportConfig, trained: torch.dtype, dtype: torch.dtype
) -> tuple[Iterator[tuple[str, Tensor]], dict[str, Any]]:
    """The tensors, each read as it is asked for, and what the JSON files gain, by their names."""
    stored = counted(model.weights().items(), "exporting")
    if model.quantizers_file is None and config.weights in ("packed", "rounded"):
        raise UsageError(f"--weights {config.weights} needs a quantized run, and {config.checkpoint} is none")
    if model.quantizers_file is None or config.weights == "original":
        plain = ((name, cast(name, weight, dtype)) for name, weight in stored)
        if model.adapter is None:
            return plain, {}
        factors = {name: values.to(dtype) for name, values in by_name(model.adapter.whole())}
        return merged(plain, factors, model.adapter.scale), {}

    from spmd_rl.quant.packed import packed, quantization_settings  # noqa: PLC0415
    from spmd_rl.quant.quantizers import Quantizers  # noqa: PLC0415

    quantizers = Quantizers.load(model.quantizers_file, model, torch.device("cpu"))
    # What was rounded in training is W in the type of the model's tensors, and not the fp32 master.
    weights = ((name, cast(name, x, trained if quantizers.site_of(name) else dtype)) for name, x in stored)
    if config.weights == "rounded":
        return ((name, cast(name, quantizers.rounded_if_due(name, x), dtype)) for name, x in weights), {}
    modelopts, vllms = quantization_settings(quantizers.scheme, model)
    documents = {"hf_quant_config.json": modelopts, "config.json": {"quantization_config": vllms}}
    return packed(weights, quantizers), documents


export_model = export  # as `spmd_rl` has it, whose `export` is this module

if __name__ == "__main__":
    cli.run(lambda: export(cli.parse_export(sys.argv[1:])))
