"""GLM-4.7-Flash: DeepSeek-V3's architecture, whose configuration lists the dense layers."""

from collections.abc import Iterator

from spmd_rl.model.architecture import Block
from spmd_rl.model.families.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    vllm_class = "glm4_moe_lite:Glm4MoeLiteForCausalLM"

    @property
    def layers(self) -> list[tuple[Block, ...]]:
        return [("attention", "moe" if kind == "sparse" else "mlp") for kind in self.config.mlp_layer_types]

    @property
    def untrained_prefixes(self) -> tuple[str, ...]:  # type: ignore[override]
        """The layers after the last, which predict further tokens."""
        first = len(self.layers)
        count = getattr(self.config, "num_nextn_predict_layers", 1)
        return tuple(f"model.layers.{number}." for number in range(first, first + count))

    @property
    def vllm_config(self) -> dict[str, object]:
        return super().vllm_config | {"first_k_dense_replace": self.count("mlp")}

    def unsupported(self) -> Iterator[str]:
        yield from super().unsupported()
        dense_layers = self.count("mlp")
        if self.layers_with("mlp") != list(range(dense_layers)):
            yield "dense layers among MoE layers"
        yield from self.settings_other_than({"first_k_dense_replace": dense_layers})
