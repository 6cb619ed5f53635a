"""The identity of a run: fingerprints of the inputs that cannot change when it is resumed."""

import hashlib

from spmd_rl.config import RunConfig
from spmd_rl.inputs.common import RunInputs
from spmd_rl.model.pretrained import Pretrained
from spmd_rl.storage.run_folder import Identity


def find_identity(config: RunConfig, inputs: RunInputs) -> Identity:
    """Each fingerprint's key is stored in run.json, and names it in the message that refuses a resume."""
    policy = inputs.model
    frozen = [extra.model for extra in inputs.extra_models if not extra.trains]  # every start loads these anew
    if policy.adapter is not None:
        frozen.append(policy)

    fixed = {model.flag: model.fingerprint for model in (policy, *frozen)}
    if any(model.options.random_init for model in frozen):  # the layout and the seed decide random weights
        for name in ("tp", "pp", "vpp", "stage_layers", "ep"):
            fixed[f"--parallel.{name.replace('_', '-')}"] = str(getattr(config.parallel, name))
        fixed["--seed"] = str(config.seed)
    fixed["--quant.format"] = "none"
    if inputs.quantization is not None:
        fixed["--quant.format"] = inputs.quantization.scheme.fingerprint()
    for model in (policy, *frozen):
        fixed[f"{model.flag} (by its weights)"] = model.weights_fingerprint
    if policy.adapter is None:
        fixed["--lora.rank"] = "0"
    else:
        fixed |= policy.adapter.identity
    if policy.vision is not None:
        fixed["--model.train-vision"] = str(policy.options.train_vision)
    for extra in inputs.extra_models:
        if extra.trains:
            fixed |= _identify_trained(extra.model)
    for model in frozen:
        if model.adapter is not None and model is not policy:
            fixed[f"{model.flag} (by its adapter)"] = str(model.adapter.identity)
    fixed["--data.train"] = inputs.train.fingerprint
    fixed["vocabulary or chat template"] = inputs.tokenizer.fingerprint()
    fixed["BOS, EOS or splitting of text"] = inputs.tokenizer.settings_fingerprint()

    code = {path: hashlib.sha256(source).hexdigest() for path, source in inputs.user_code.items()}
    return Identity(fixed, code)


def _identify_trained(model: Pretrained) -> dict[str, str]:
    """Return the fingerprints of a model that trains beside the policy."""
    fixed = {model.flag: model.fingerprint, f"--{model.role}.lora-rank": "0"}
    if model.merged_adapter is not None:
        fixed[f"{model.flag} (by its adapter)"] = str(model.merged_adapter.identity)
    if model.adapter is not None:  # then every start loads its base anew
        fixed[f"--{model.role}.lora-rank"] = str(model.adapter.rank)
        fixed[f"{model.flag} (by its weights)"] = model.weights_fingerprint
    return fixed
