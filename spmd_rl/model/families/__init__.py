"""One file for each family of models, with all that is particular to it. Nothing else asks which family it has.
A subclass of `Pretrained` that names its `model_type` is a family from the moment that it is imported."""

import importlib
import json
import pkgutil

from transformers import AutoConfig

from spmd_rl.config import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.model.pretrained import FAMILIES, Pretrained, local_folder
from spmd_rl.storage.checkpoints import Checkpoint

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")


def find_model(options: ModelConfig, role: str = "model", checkpoint: Checkpoint | None = None) -> Pretrained:
    """Read the configuration, and refuse what we would compute wrongly. Weights are fetched on first use."""
    folder = local_folder(options.name, flag := f"--{role}.name")
    if checkpoint is None and not (folder / "config.json").exists():
        checkpoint = Checkpoint.at(folder)
    if checkpoint is not None:
        folder = checkpoint.model_files
    try:
        model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
        if model_type not in FAMILIES:
            raise ValueError(f"its model type is {model_type!r}; supported are {', '.join(FAMILIES)}")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"{flag}: cannot use the config.json of {options.name}: {error}") from None
    model = FAMILIES[model_type](config, options, folder, role, checkpoint)
    config.architectures = config.architectures or [model.architecture]
    if features := list(model.unsupported()):
        raise UsageError(f"{flag}: {options.name} has what is not supported: {'; '.join(features)}")
    if options.router_aux_coef and not model.experts:
        raise UsageError(f"--model.router-aux-coef needs a model with experts, and {options.name} has none")
    return model
