"""Times whole GRPO steps on random weights, and prints the time by phase and the peak memory.

    .venv/bin/python benchmarks/run.py                            workloads A and B
    .venv/bin/python benchmarks/run.py A -- --memory.sleep True   flags after `--` go to spmd_rl.grpo
    .venv/bin/python benchmarks/run.py P T --shape qwen3.5-2b     a picture in each prompt, and as much text

Each workload is one run of the real program, in a process of its own. A figure is the median over the steps
after the first. The estimate is that of a dry run with the same flags.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pictures
from tokenizers import Tokenizer, models, pre_tokenizers

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Workload:
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    long_tail: bool = False
    picture_tokens: int = 0  # among the prompt's, of one picture


WORKLOADS = {
    "A": Workload(32, 8, 256, 512),
    "B": Workload(16, 16, 1536, 256),
    "C": Workload(32, 8, 256, 8192, long_tail=True),
    "P": Workload(32, 8, 1088, 512, picture_tokens=1024),
    "T": Workload(32, 8, 1088, 512),
    "small": Workload(8, 4, 256, 256),
    "smoke": Workload(2, 4, 24, 8),
    "smoke-pictures": Workload(2, 4, 24, 8, picture_tokens=16),
}
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {  # the sizes above, then the vocabulary
    "qwen3-0.6b": (28, 1024, 3072, 16, 8, 151936),
    "qwen3-1.7b": (28, 2048, 6144, 16, 8, 151936),
    "qwen3-4b": (36, 2560, 9728, 32, 8, 151936),
    "qwen3-8b": (36, 4096, 12288, 32, 8, 151936),
    "qwen3-14b": (40, 5120, 17408, 40, 8, 151936),
    "qwen3-32b": (64, 5120, 25600, 64, 8, 151936),
    "qwen2.5-1.5b": (28, 1536, 8960, 12, 2, 151936),
    "qwen3.5-2b": (24, 2048, 6144, 8, 2, 248320),
    "gemma-3-1b": (26, 1152, 6912, 4, 1, 262144),
    "moe-2b": (8, 2048, 768, 32, 4, 151936),
    "qwen3.5-tiny": (4, 64, 128, 2, 2, 512),
    "tiny": (2, 64, 128, 2, 2, 512),
}
EXPERTS = {"moe-2b": 40}  # Qwen3-30B-A3B's layer with fewer experts, of which a token takes 8
UNTIED = ("qwen3-8b", "qwen3-14b", "qwen3-32b")
PHASES = ("step", "generate", "train", "handover", "reward", "gather")


def write_model(folder: Path, shape: str) -> int:
    """Write a configuration, and a tokenizer whose word `w7` is token 7. Returns the vocabulary's size."""
    *sizes, vocab_size = SHAPES[shape]
    config = dict(zip(_SIZES, sizes, strict=True)) | {
        "model_type": "qwen2" if shape.startswith("qwen2") else "qwen3",
        "vocab_size": vocab_size,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "tie_word_embeddings": shape not in UNTIED,
    }
    if shape in EXPERTS:
        routing = {"num_experts": EXPERTS[shape], "num_experts_per_tok": 8, "norm_topk_prob": True}
        config |= routing | {"model_type": "qwen3_moe", "moe_intermediate_size": config["intermediate_size"]}
    if shape.startswith("qwen3.5"):  # three of four layers are delta nets
        config |= {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_value_heads": 16}
    if shape.startswith("gemma-3"):  # five of six layers have a window
        config |= {"model_type": "gemma3_text", "head_dim": 256, "sliding_window": 512}
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, vocab_size)
    return vocab_size


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "words").mkdir()
    words.save(str(folder / "words" / "tokenizer.json"))
    (folder / "words" / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def arguments(workload: Workload, shape: str, steps: int, folder: Path) -> list[str]:
    """Python's arguments for a run into `folder`/run, on inputs that this writes there."""
    vocab_size = write_model(folder, shape)
    word_count = workload.prompt_tokens
    if workload.picture_tokens:
        pictures.add_tower(folder, shape)
        vocab_size -= len(pictures.MARKS)
        word_count -= workload.picture_tokens + 2  # with its start and its end
    rng = random.Random(0)
    with (folder / "prompts.jsonl").open("w") as file:
        for number in range(workload.prompts * steps):
            text = " ".join(f"w{rng.randrange(vocab_size)}" for _ in range(word_count))
            row: dict[str, object] = {"prompt": text}
            if workload.picture_tokens:
                pictures.write_picture(folder / f"{number}.jpg", workload.picture_tokens, number)
                row = {"prompt": [{"role": "user", "content": text}], "image": f"{number}.jpg"}
            print(json.dumps(row), file=file)
    options = {
        "--model.name": folder,
        "--model.tokenizer": folder / "words",
        "--data.train": folder / "prompts.jsonl",
        "--reward.fn": f"{HERE / 'reward.py'}:even_tokens",
        "--rollout.prompts-per-step": workload.prompts,
        "--rollout.samples-per-prompt": workload.samples,
        "--rollout.max-new-tokens": workload.new_tokens,
        "--steps": steps,
        "--checkpoint.keep": 0,
        "--output-dir": folder / "run",
    }
    command = [str(HERE / "steps.py")]
    if workload.long_tail:
        command.append("--long-tail")
    command += ["--model.random-init", "--rollout.ignore-eos"]
    for flag, value in options.items():
        command += [flag, str(value)]
    return command


def read_lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def measure(workload: Workload, command: list[str], folder: Path) -> dict[str, str] | None:
    """Run Python with these arguments, which write into `folder`/run. Returns the figures, or None if it fails."""
    started = time.time()
    if subprocess.run([sys.executable, *command]).returncode:
        return None

    metrics = folder / "run" / "metrics.jsonl"
    log = (folder / "run" / "logs" / "rank0.log").read_text()
    steps = read_lines(metrics)
    warm = steps[1:]
    samples = workload.prompts * workload.samples
    memory = "memory/gpu_peak_gib" if "memory/gpu_peak_gib" in steps[0] else "memory/host_gib"
    training_speed = samples * statistics.median(step["completion/length"] / step["time/train"] for step in warm)
    warm_tokens = samples * sum(step["completion/length"] for step in warm)
    all_tokens = samples * sum(step["completion/length"] for step in steps)
    warm_seconds = sum(step["time/step"] for step in warm)
    figures = {}
    for phase in PHASES:
        figures[f"{phase}, s"] = f"{statistics.median(step[f'time/{phase}'] for step in warm):.2f}"
    return figures | {
        "each step, s": ",".join(f"{step['time/step']:.1f}" for step in steps),
        "generated tokens/s": f"{warm_tokens / sum(step['time/generate'] for step in warm):.0f}",
        "trained tokens/s": f"{training_speed:.0f}",
        "tokens/s of all steps": f"{all_tokens / sum(step['time/step'] for step in steps):.0f}",
        "mean length": f"{statistics.fmean(step['completion/length'] for step in steps):.0f}",
        "peak memory, GiB": f"{max(step.get(memory, 0) for step in steps):.1f}",
        "estimated peak, GiB": re.findall(r"estimated peak ([\d.]+) GiB", log)[-1],
        "passes repeated": str(log.count("warning: out of memory")),
        "worst mismatch": f"{max(step['mismatch/mult_prob_error'] for step in steps):.4f}",
        "worst mismatch KL": f"{max(step['mismatch/kl'] for step in steps):.5f}",
        "shared weights": f"{min(step['weights/shared_fraction'] for step in steps):.0%}",
        "samples not trained": f"{sum(samples * step['zero_advantage_fraction'] for step in steps):.0f}",
        "compilations by step": ",".join(str(step["compilations"]) for step in steps),
        "first step done, s": f"{metrics.stat().st_mtime - warm_seconds - started:.0f}",
    }


def estimate(workload: Workload, command: list[str], folder: Path) -> str:
    """Return the seconds of a step by a dry run of the same command. A long tail has its second step's lengths."""
    flags = ["--dry-run", "--plan.gpus", "1", "--output-dir", str(folder / "dry-run")]
    if workload.long_tail:
        from steps import long_tail_lengths  # noqa: PLC0415  # it imports torch

        groups = long_tail_lengths(2, workload.prompts, workload.samples)
        flags += ["--plan.lengths", *(str(min(length, workload.new_tokens)) for group in groups for length in group)]
    result = subprocess.run([sys.executable, *command, *flags], capture_output=True, text=True)
    found = re.search(r"^time .* about (\S+) s a step", result.stdout, re.MULTILINE)
    if result.returncode:
        print(result.stderr, file=sys.stderr)
    return found[1] if found else "none"


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    print(f"\n{title:22}" + "".join(f"{name:>22}" for name in columns))
    for figure in next(iter(columns.values()), ()):
        print(f"{figure:22}" + "".join(f"{column[figure]:>22}" for column in columns.values()), flush=True)


def main() -> None:
    words = sys.argv[1:]
    separator = words.index("--") if "--" in words else len(words)
    flags = words[separator + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS, help="default: A B")
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-1.7b")
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    parser.add_argument("--short-first", action="store_true", help="cut the completions of the untimed first step")
    parser.add_argument("--keep", type=Path, help="keep the runs' folders in this one")
    args = parser.parse_args(words[:separator])
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    if any(WORKLOADS[name].picture_tokens for name in args.workloads) and args.shape not in pictures.TOWERS:
        parser.error(f"pictures need a --shape with a vision tower: {' or '.join(pictures.TOWERS)}")

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.workloads or ["A", "B"]:
            folder = (args.keep or Path(scratch)) / f"{args.shape}-{name}"
            folder.mkdir(parents=True)
            command = [*arguments(WORKLOADS[name], args.shape, args.steps, folder), *flags]
            if args.short_first:
                command.insert(1, "--short-first")
            figures = measure(WORKLOADS[name], command, folder)
            if figures is None:
                sys.exit(f"workload {name} failed")
            results[name] = {"estimated step, s": estimate(WORKLOADS[name], command, folder)} | figures
    print_table(args.shape, results)
    if {"P", "T"} <= results.keys():
        ratio = float(results["P"]["step, s"]) / float(results["T"]["step, s"])
        print(f"\na step with pictures takes {ratio:.3f} x as long as one with text")


if __name__ == "__main__":
    main()
