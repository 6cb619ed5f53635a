"""Rehearses the recipes for 8 to 32 GPUs at full size on one, and prints their peaks, times and estimates.

    .venv/bin/python benchmarks/rehearse.py                                       all six
    .venv/bin/python benchmarks/rehearse.py gpt-oss-20b -- --plan.lengths 1024    flags after `--` go to spmd_rl.grpo

It needs no network. The models have the published shapes and random weights. Prompts are random, and about as long as
GSM8K's. Completions have the lengths below, and the cache is planned for the recipe's limit.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from run import HERE, print_table, write_tokenizer

PROMPTS = 2048  # two steps of the largest recipe
PROMPT_TOKENS = 100
LENGTHS = (128, 192, 256, 256, 320, 384, 512, 1024)
PHASES = ("generate", "handover", "reference", "train")
GIB = 2**30
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")


@dataclass(frozen=True)
class Job:
    gpus: int
    sizes: tuple[int, ...]  # in the order of `_SIZES`
    config: dict[str, object]  # the other values that decide the work, where transformers' defaults differ


JOBS = {
    "llama-3.1-8b": Job(8, (32, 4096, 32, 8, 128, 128256), {"model_type": "llama", "intermediate_size": 14336}),
    "verl-qwen3-8b": Job(8, (36, 4096, 32, 8, 128, 151936), {"model_type": "qwen3", "intermediate_size": 12288}),
    "qwen3-30b-a3b": Job(
        32,
        (48, 2048, 32, 4, 128, 151936),
        {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
        | {"norm_topk_prob": True},
    ),
    "nano-w4a16": Job(
        32,
        (52, 2688, 32, 2, 128, 131072),
        {"model_type": "nemotron_h", "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"}
        | {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5},
    ),
    "gpt-oss-20b": Job(8, (24, 2880, 64, 8, 64, 201088), {"model_type": "gpt_oss", "num_local_experts": 32}),
    "glm-4.7-flash": Job(8, (47, 2048, 20, 20, 64, 154880), {"model_type": "glm4_moe_lite"}),
}


def write_inputs(job: Job, folder: Path) -> None:
    config = dict(zip(_SIZES, job.sizes, strict=True)) | {"max_position_embeddings": 131072} | job.config
    (folder / "config.json").write_text(json.dumps(config))
    vocab_size = job.sizes[-1]
    write_tokenizer(folder, vocab_size)
    rng = random.Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for _ in range(PROMPTS):
            words = (f"w{rng.randrange(vocab_size)}" for _ in range(PROMPT_TOKENS))
            print(json.dumps({"prompt": " ".join(words)}), file=file)


def flags_for(recipe: str, folder: Path) -> list[str]:
    """The recipe's flags for the inputs in `folder`. None of them is about memory."""
    options = {
        "--recipe": recipe,
        "--plan.gpus": JOBS[recipe].gpus,
        "--model.name": folder,
        "--model.tokenizer": folder / "words",
        "--data.train": folder / "prompts.jsonl",
        "--reward.fn": f"{HERE / 'reward.py'}:even_tokens",
        "--output-dir": folder / "run",
    }
    options |= dict.fromkeys(("--data.system-prompt", "--data.thinking", "--data.val", "--checkpoint.best"))
    flags = ["--model.random-init", "--plan.lengths", *map(str, LENGTHS), "--log.wandb", "None"]
    for flag, value in options.items():
        flags += [flag, str(value)]
    return flags


def read_figures(folder: Path) -> dict[str, str]:
    report = json.loads((folder / "run" / "rehearsal.json").read_text())
    measured = report["measured"]
    estimated = report["estimated"]
    figures = {
        "layout": report["job"]["layout"],
        "parameters, GiB": f"{sum(measured['parameter_bytes'].values()) / GIB:.1f}",
        "peak, GiB": f"{measured['peak_bytes'] / GIB:.1f}",
        "planned peak, GiB": f"{report['plan']['peak_bytes'] / GIB:.1f}",
        "savings": str(len(report["plan"]["savings"])),
        "micro-batch tokens": str(report["plan"]["micro_batch_tokens"]),
    }
    for phase in PHASES:
        figures[f"{phase} peak, GiB"] = f"{measured['peak_bytes_by_phase'].get(phase, 0) / GIB:.1f}"
    for phase in PHASES:
        figures[f"{phase}, s"] = f"{measured['seconds_by_phase'].get(phase, 0):.1f}"
    return figures | {
        "first step done, s": f"{measured['start_seconds']:.0f}",
        "rehearsed step, s": f"{measured['step_seconds']:.1f}",
        "estimated step, s": f"{estimated['step_seconds']:.1f}",
        "estimated tokens/s/GPU": f"{estimated['tokens_per_second_per_gpu']:.0f}",
    }


def main() -> None:
    words = sys.argv[1:]
    separator = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipes", nargs="*", choices=JOBS, help="default: all")
    parser.add_argument("--keep", type=Path, help="keep the rehearsals' folders in this one")
    args = parser.parse_args(words[:separator])

    results = {}
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for recipe in args.recipes or JOBS:
            folder = (args.keep or Path(scratch)) / recipe
            folder.mkdir(parents=True, exist_ok=True)
            write_inputs(JOBS[recipe], folder)
            flags = [*flags_for(recipe, folder), "--rehearse", *words[separator + 1 :]]
            if subprocess.run([sys.executable, "-m", "spmd_rl.grpo", *flags]).returncode:
                failed.append(recipe)
            else:
                results[recipe] = read_figures(folder)
    print_table("rehearsed", results)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
