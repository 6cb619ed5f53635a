"""The manual's commands, one after another in one folder as a reader would run them, but at tiny size."""

import json
import re
import runpy
import shlex
import tomllib

import pyarrow
import pyarrow.parquet

import spmd_rl
from spmd_rl import launch
from spmd_rl.compat import versions

from support import ROOT, oracle, runs, tiny
from support.ranks import on_ranks

NAMES = "models data pictures rewards runs algorithms python environments agents scaling"
NAMES += " lora precision quantization performance architecture reference tested options migrating"
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *(ROOT / f"docs/{x}.md" for x in NAMES.split()))}
ELSEWHERE = {  # by their beginnings, the commands that other tests run
    "launch/test": "this",
    "launch/setup": "this",
    "pip install": "test_install.py",
    "MAMBA_SKIP_CUDA_BUILD": "launch/setup",
    "sbatch": "test_slurm.py",
    "python benchmarks/": "test_launch.py",
    "uv ": "test_libraries.py",
    ".tools/openenv/": "test_libraries.py",
    "launch/run grpo --env.library": "test_libraries.py",
    "launch/run grpo --recipe pictures": "test_picture_runs.py",
    "launch/run grpo --recipe reasoning-gym": "test_libraries.py",
}


def commands():
    for text in PAGES.values():
        for block, cell in re.findall(
            r"```sh\n(.*?)```|^\| `((?:launch/run|torchrun|python) [^`]+)` \|", text, re.S | re.M
        ):
            for line in (block or cell).replace("\\\n", "").splitlines():
                if not line.startswith(tuple(ELSEWHERE)):
                    yield shlex.split(line, comments=True), bool(cell)


def write_files(folder):
    for text in PAGES.values():
        for content, name in re.findall(r"```(?:python|yaml)\n(# (\S+)\n.*?)```", text, re.S):
            (folder / name).write_text(content)
    asked = [{"role": "user", "content": "1+1?"}]
    said = [{"role": "assistant", "content": "2"}]
    for name in ("rows", "val"):
        tiny.write_rows(folder / f"{name}.jsonl", [{"question": "1+1?", "answer": 2}])
    tiny.write_rows(folder / "chats.jsonl", [{"messages": asked + said}])
    tiny.write_rows(folder / "pairs.jsonl", [{"prompt": asked, "chosen": "2", "rejected": "3"}])
    tiny.write_rows(folder / "gym.jsonl", [{"responses_create_params": {"input": asked}}])
    (folder / "fragen.csv").write_text("Frage;Antwort\n1+1?;2\n")
    verl = {"data_source": "sums", "prompt": asked, "reward_model": {"ground_truth": "2"}}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), folder / "train.parquet")


def shrunk(program, flags, model):
    """A tiny model for one from the Hub, local rows for a recipe's Hub dataset, and one small step."""
    if program in ("export", "report") or "--help" in flags:
        return flags
    flags = [str(ROOT / flag) if flag.startswith("examples/") else flag for flag in flags]
    flags = [str(model) if flag.startswith("Qwen/") else flag for flag in flags]
    if program.endswith("twice.py"):
        return flags
    more = {} if "--model.name" in flags else {"model.name": model}
    if program == "distill" and len(flags) == 0:
        more["teacher.name"] = model
    if "--recipe" in flags and "quickstart" not in flags:
        more |= {"data.train": "rows.jsonl", "data.val": "val.jsonl"}
    more |= {"rollout.max-new-tokens": 2, "reward.workers": 1} if program not in ("sft", "dpo", "reward_model") else {}
    fewest = 2 if "--rollout.max-lag" in flags else 1
    more |= {"rollout.prompts-per-step": fewest} if program not in ("sft", "dpo", "reward_model", "eval") else {}
    more |= {"steps": 1} if program != "eval" and "--epochs" not in flags else {}
    more |= {"rollout.max-new-tokens": 99, "data.val": "None"} if "--env.agent" in flags else {}
    more |= {"overlong.buffer": 1} if "dapo" in flags else {}
    return [*flags, *runs.spelled(more)]


def test_every_command_runs(checkpoint, tmp_path):
    """The ranks are forked here, to save their imports. test_launch.py has the launchers themselves."""
    write_files(tmp_path)
    found = list(commands())
    assert len(found) > 25
    for number, (words, is_in_table) in enumerate(found):
        print(shlex.join(words))
        ranks, words = (int(words[2]), ["python", *words[3:]]) if words[0] == "torchrun" else (1, words)
        if words[0] in ("launch/run", "spmd-rl"):
            assert words[1] in launch.PROGRAMS
            words = ["python", "-m", f"spmd_rl.{words[1]}", *words[2:]]
        home = ROOT if words[1].startswith("examples/") else tmp_path
        target, *flags = words[2:] if words[1] == "-m" else [str(home / words[1]), *words[2:]]
        flags = shrunk(target.removeprefix("spmd_rl."), flags, checkpoint("llama"))
        flags += ["--output-dir", f"table/{number}"] * is_in_table  # those are alternatives, and no sequence
        on_ranks(ranks, runs.python, tmp_path, *(words[1:3] if words[1] == "-m" else [target]), *flags)

    assert oracle.load(tmp_path / "my-model").config.vocab_size == 61
    for name, algorithm in {"my-nvfp4-model": "W4A16_NVFP4", "my-mixed-model": "MIXED_PRECISION"}.items():
        assert (
            json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]["quant_algo"] == algorithm
        )
    assert "mine" in (tmp_path / "runs" / "gsm8k" / "report.html").read_text()
    assert list((tmp_path / "runs" / "gsm8k" / "wandb").glob("offline-run-*/*.wandb"))
    assert tiny.read_lines(tmp_path / "runs" / "guess" / "metrics.jsonl")[0]["env/turns"] >= 1


def test_the_readmes_python_trains(checkpoint, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[ROOT / "README.md"], re.S)
    tiny_one = f"steps=1, model={{'name': {str(checkpoint('llama'))!r}}}"
    (tmp_path / "example.py").write_text(example.replace("steps=2", tiny_one))
    on_ranks(1, runs.python, tmp_path, "example.py")
    (line,) = tiny.read_lines(tmp_path / "runs" / "grpo" / "metrics.jsonl")
    assert line["reward/lambda"] == -line["completion/length"]


def test_the_pages_name_only_flags_that_exist_and_link_only_to_what_does():
    known = set(re.findall(r"^\| `(--\S+)`", PAGES[ROOT / "docs/options.md"], re.M))
    assert set(PAGES) == {ROOT / "README.md", *ROOT.glob("docs/*.md")}
    for path, text in PAGES.items():
        assert {flag.replace(".no-", ".") for flag in re.findall(r"--[a-z]+\.[a-z0-9-]+", text)} <= known, path
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            file = (path.parent / target).resolve() if target else path
            assert file.exists(), (path, target)
            headings = re.findall(r"^#+ (.*)", PAGES[file], re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings], (path, anchor)


def test_the_picture_of_packages_is_the_import_contract_and_the_install_commands_are_those_that_we_ask_for():
    contract = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]
    (picture,) = re.findall(r"```text\n(.*?)```", PAGES[ROOT / "docs/architecture.md"], re.S)
    assert [" | ".join(row.partition("  ")[0].split()) for row in picture.splitlines()] == contract["layers"]
    assert all(
        versions.install_command(name) in "".join(PAGES.values())
        for name in ("megatron-bridge", "mamba-ssm", "fla-core")
    )


def test_the_reference_is_the_one_generated_from_the_source_and_has_every_public_name():
    page = PAGES[ROOT / "docs/reference.md"]
    script = runpy.run_path(ROOT / "scripts" / "reference_page.py")
    assert script["page"]() == page, "run scripts/reference_page.py"
    classes_and_functions = re.findall(r"^### (\w+)$", page, re.M)
    configurations = re.findall(r"^\| `(\w+Config)` \|", page, re.M)
    assert set(spmd_rl.__all__) <= {*classes_and_functions, *configurations}
