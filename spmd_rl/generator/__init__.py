"""The vLLM engine, in this process and on the trainer's weights, with what makes its decoding fast.
Nothing outside this package imports vLLM."""

from spmd_rl.compat import in_order
from spmd_rl.compat.quick_imports import importing_quickly

in_order.before_vllm()

with importing_quickly():
    from spmd_rl.generator.generator import Generator
    from spmd_rl.generator.lora import ServedAdapter
    from spmd_rl.generator.sharing import SharedWeights
    from spmd_rl.generator.stop_texts import StopTexts
    from spmd_rl.generator.streaming import StreamedWeights
