"""Whole GRPO runs and bare engines, at tiny size."""

import itertools
import os
import runpy
import sys
import threading
import time
from fnmatch import fnmatch
from signal import SIG_DFL, SIGHUP
from signal import signal as set_handler

import numpy as np
import torch
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

import spmd_rl
from spmd_rl.batch import Batch, Request, Sequence
from spmd_rl.config import ModelConfig, RolloutConfig
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.model.families import find_model
from spmd_rl.plan.footprint import Workload
from spmd_rl.plan.layout import engine_layout
from spmd_rl.plan.memory import MemoryPlan
from spmd_rl.plan.residents import SLEEP
from spmd_rl.run.background_saving import THREAD_NAME

from support import tiny

ALGORITHMS = {"grpo": "GRPO", "ppo": "PPO", "sft": "SFT", "dpo": "DPO", "distill": "Distill"}
ALGORITHMS["reward_model"] = "RewardModel"


def flags(folder, scratch, *more, rows=6):
    """A short run of the model in `folder`, into `scratch`/run. Later flags override earlier ones."""
    reward = scratch / "reward.py"
    vowel_ids = [tiny.VOCABULARY.index(vowel) for vowel in "aeiou"]
    reward.write_text(
        "def vowels(completion_ids, **_):\n"
        f"    return [sum(i in {vowel_ids} for i in ids) / len(ids) for ids in completion_ids]\n"
    )
    prompts = [{"prompt": [{"role": "user", "content": f"say {i} words" + " now" * i}]} for i in range(rows)]
    given = {
        "--model.name": folder,
        "--data.train": tiny.write_rows(scratch / "train.jsonl", prompts),
        "--reward.fn": f"{reward}:vowels",
        "--reward.workers": 1,
        "--output-dir": scratch / "run",
        "--steps": 3,
        "--optim.lr": 1e-2,
        "--rollout.prompts-per-step": 2,
        "--rollout.samples-per-prompt": 4,
        "--rollout.max-new-tokens": 10,
        "--log.samples": -1,
    }
    return [str(word) for word in itertools.chain(*given.items(), more)]


def spelled(options):
    """The flags for a mapping whose keys lack the dashes."""
    words = []
    for name, value in options.items():
        words.append(f"--{name}")
        words += value if isinstance(value, list) else [value]
    return [str(word) for word in words]


def layout_flags(layout):
    """The flags for these keywords of `ParallelConfig`."""
    words = []
    for name, value in layout.items():
        words.append(f"--parallel.{name.replace('_', '-')}")
        if value is not True:
            words.extend(np.ravel(value))
    return [str(word) for word in words]


def train(flags, program="grpo"):
    flags = [str(flag) for flag in flags]
    if program == "eval":
        from spmd_rl.eval import evaluate, options

        evaluate(options(flags))
        return
    algorithm = getattr(spmd_rl, ALGORITHMS[program])
    algorithm.train(algorithm.options(flags))


def python(folder, *words):
    """What `python WORDS` does in that folder."""
    os.chdir(folder)
    try:
        if words[0] == "-m":
            sys.argv[1:] = words[2:]
            runpy.run_module(words[1], run_name="__main__")
        else:
            sys.argv[1:] = words[1:]
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        assert not stop.code


def train_until(flags, moment, signal, count=1, rank=0):
    """One rank sends itself a signal just before the `count`th such moment.

    That is `update`, or a pattern for what is done to a file: `open PATH MODE` or `os.rename PATH TARGET`.
    At a moment of the run's own thread, a checkpoint that is being written is first left to finish.
    """
    seen = itertools.count(1)

    def watch(event, args=()):
        if not moment.startswith(event) or os.environ["RANK"] != str(rank):
            return
        if fnmatch(" ".join(map(str, [event, *args[:2]])), moment) and next(seen) == count:
            if threading.current_thread() is threading.main_thread():
                wait_for_checkpoint()
            os.kill(os.getpid(), signal)

    set_handler(SIGHUP, SIG_DFL)  # the tests may run under nohup, which a run would obey
    sys.addaudithook(watch)
    register_optimizer_step_pre_hook(lambda *_: watch("update"))
    train(flags)


def wait_for_checkpoint():
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD_NAME):
            thread.join()


def hold_step(scratch, step):
    """Makes the reward of `flags` create a file when this step first reaches it, and wait while that is empty."""
    held = scratch / "held"
    with (scratch / "reward.py").open("a") as file:
        file.write(
            "import pathlib, time\n"
            f"plain, held = vowels, pathlib.Path({str(held)!r})\n"
            "def vowels(completion_ids, trainer_state, **_):\n"
            f"    while trainer_state.global_step == {step - 1} and (held.touch() or not held.read_text()):\n"
            "        time.sleep(0.1)\n"
            "    return plain(completion_ids)\n"
        )
    return held


def release_after_the_signal(held):
    time.sleep(3)  # for it to pass from process to process
    held.write_text("go on")


def assert_same_run(folder, other):
    """Bit for bit, but for times and memory."""

    def results(run):
        lines = tiny.read_lines(run / "metrics.jsonl")
        kept = [{key: x for key, x in line.items() if not key.startswith(("time/", "memory/"))} for line in lines]
        return kept, tiny.read_lines(run / "samples.jsonl")

    assert results(folder) == results(other)
    weights = (load_file(run / "hf" / "model.safetensors") for run in (folder, other))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def new_generator(
    folder,
    trainer,
    mesh,
    stop_ids=(),
    sleep=False,
    kv_cache_bytes=2**22,
    samples=16,
    dtype="auto",
    longest=140,
    tower=None,
    **rollout,
):
    from spmd_rl.generator import Generator, SharedWeights, StopTexts, StreamedWeights
    from spmd_rl.generator.lora import ServedAdapter

    plan = MemoryPlan(kv_cache_bytes, 64, frozenset({SLEEP} if sleep else ()))
    model = find_model(ModelConfig(str(folder), dtype=dtype))
    layout = engine_layout(model, mesh.parallel, RolloutConfig(**rollout), mesh.size)
    weights = SharedWeights(model, trainer.weights()) if layout.shared else StreamedWeights(model, trainer.hf_tensors)
    quantizers = trainer.quantized.quantizers.inputs if trainer.quantized else {}
    workload = Workload(4, samples, longest - 40, 40, layout)
    stop_texts = StopTexts((), Tokenizer(model))
    adapter = ServedAdapter(model.adapter, trainer.adapters.whole) if model.adapter else None
    generator = Generator(model, weights, mesh, workload, plan, stop_ids, True, quantizers, adapter, stop_texts, tower)
    generator.wake()
    return generator


def sample(generator, prompts, sampling, new_tokens=12, seed=0):
    """The sampled batch, the generator's flat logprobs, and which completions were cut off."""
    requests = [Request(np.array(prompt), new_tokens, seed + i) for i, prompt in enumerate(prompts)]
    done = [completion for _, completion in sorted(generator.generate(requests, sampling), key=lambda pair: pair[0])]
    batch = Batch(tuple(Sequence.of(p, c.tokens) for p, c in zip(prompts, done, strict=True)), sampling)
    return batch, np.concatenate([c.logprobs for c in done]), [c.truncated for c in done]
