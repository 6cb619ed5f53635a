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

from spmd_rl.config import ExportConfig, ModelConfig
from spmd_rl.data.tokenizer import Tokenizer, needs_own_code
from spmd_rl.errors import RunError, UsageError
from spmd_rl.model.families import find_model
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.model.read import cast
from spmd_rl.model.write import write_config, write_weights
from spmd_rl.run import cli
from spmd_rl.storage.checkpoints import QUANTIZERS, Checkpoint, Damaged
from spmd_rl.system.terminal import counted, say


def export(config: ExportConfig) -> None:
    """Not collective: under torchrun, the first rank does it all."""
    if os.environ.get("RANK", "0") != "0":
        return
    source, target = Path(config.checkpoint).expanduser(), Path(config.output_dir).expanduser().absolute()
    checkpoint = Checkpoint.at(source)
    if checkpoint is None and not (source / QUANTIZERS).exists():
        raise UsageError(f"--checkpoint {config.checkpoint} is neither a checkpoint nor a run's folder that has one")
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise UsageError(f"--output-dir {config.output_dir} exists and is not an empty folder")
    if checkpoint is not None and (cause := checkpoint.damage("exp_avg")):
        say(f"warning: {Damaged(checkpoint.path, cause)}, but only in the optimizer's state; its weights are sound")

    model = find_model(ModelConfig(str(source)), checkpoint=checkpoint)
    weights, documents = _contents(model, config)
    stop_ids = [] if needs_own_code(model.folder) else Tokenizer(model).stop_ids
    partial = target.with_name(f"{target.name}.partial-{os.getpid()}")
    try:
        shutil.copytree(model.folder, partial, ignore=shutil.ignore_patterns("*.safetensors*", QUANTIZERS))
        write_config(model, partial, stop_ids)  # release 4aa353e left its checkpoints without some of this
        documents["config.json"] = json.loads((partial / "config.json").read_bytes()) | documents["config.json"]
        for name, document in documents.items():
            (partial / name).write_text(json.dumps(document, indent=2) + "\n")
        write_weights(weights, partial)
        partial.rename(target)
    except OSError as error:
        raise RunError(f"could not export {config.checkpoint} to {config.output_dir}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    say(f"saved     {f'step {checkpoint.step}' if checkpoint else source} as {config.output_dir}")


def _contents(model: Pretrained, config: ExportConfig) -> tuple[Iterator[tuple[str, Tensor]], dict[str, Any]]:
    """The tensors, each read as it is asked for, and the JSON files by name."""
    settings = json.loads((model.folder / "config.json").read_bytes())
    stored = counted(model.weights().items(), "exporting")
    trained = getattr(torch, settings["dtype"])
    wanted = {"auto": settings["dtype"], "bf16": "bfloat16", "fp32": "float32"}[config.dtype]
    settings["dtype"] = settings["torch_dtype"] = wanted
    dtype, documents = getattr(torch, settings["dtype"]), {"config.json": settings}
    if model.quantizers_file is None and config.weights in ("packed", "rounded"):
        raise UsageError(f"--weights {config.weights} needs a quantized run, and {config.checkpoint} is none")
    if model.quantizers_file is None or config.weights == "original":
        return ((name, cast(name, weight, dtype)) for name, weight in stored), documents

    from spmd_rl.quant.packed import packed, quantization_settings  # noqa: PLC0415
    from spmd_rl.quant.quantizers import Quantizers  # noqa: PLC0415

    quantizers = Quantizers.load(model.quantizers_file, model, torch.device("cpu"))
    # What was rounded in training is W in the type of the model's tensors, and not the fp32 master.
    weights = ((name, cast(name, x, trained if quantizers.site_of(name) else dtype)) for name, x in stored)
    if config.weights == "rounded":
        return ((name, cast(name, quantizers.rounded_if_due(name, x), dtype)) for name, x in weights), documents
    documents["hf_quant_config.json"], settings["quantization_config"] = quantization_settings(quantizers.scheme, model)
    return packed(weights, quantizers), documents


if __name__ == "__main__":
    cli.run(lambda: export(cli.parse_export(sys.argv[1:])))
