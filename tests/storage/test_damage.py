"""Damaged checkpoints and changed flags: a good checkpoint always remains, and is the one that is taken."""

import io
import json
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from spmd_rl import ExportConfig, export_model
from spmd_rl.config import CheckpointConfig, DataConfig, ParallelConfig, RunConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.run.context import Run
from spmd_rl.run.saving import begin_checkpoint, complete_checkpoint
from spmd_rl.storage import integrity
from spmd_rl.storage.checkpoints import Checkpoint, newest_good
from spmd_rl.storage.resuming import Job, plan_start, set_back_to_start
from spmd_rl.storage.run_folder import METRICS, Identity, RunFolder
from spmd_rl.system.distributed import join

from support import ROOT, ranks, runs, tiny
from support.ranks import on_ranks


def tensors_of(folder):
    return next(folder.glob("state/*.distcp"))


def zero_some(folder, kind="weight/"):
    """Within the largest tensor of that kind."""
    places = dcp.FileSystemReader(folder / "state").read_metadata().storage_data
    place = max((x for index, x in places.items() if index.fqn.startswith(kind)), key=lambda x: x.length)
    with (folder / "state" / place.relative_path).open("r+b") as file:
        file.seek(place.offset + place.length // 2)
        file.write(bytes(place.length // 8))


DAMAGE = {
    "zeros": zero_some,
    "cut": lambda folder: tensors_of(folder).write_bytes(tensors_of(folder).read_bytes()[:999]),
    "no tensors": lambda folder: tensors_of(folder).unlink(),
    "no index": lambda folder: (folder / "state" / ".metadata").write_bytes(b""),
    "no tokenizer": lambda folder: (folder / "model" / "tokenizer.json").unlink(),
    "no manifest": lambda folder: (folder / "checkpoint.json").write_text("{"),
}


class Killed(BaseException):
    pass


class Store:
    """A run's folder, beside our own record of what it has held. A kill ends it before some change to the disk."""

    changes_left = None

    @classmethod
    def count_change(cls, event, args):
        is_change = event.startswith(("os.re", "os.rm", "os.mk", "os.sy", "os.tr")) or (
            event == "open" and args[1] != "r"
        )
        if is_change and cls.changes_left is not None:
            cls.changes_left -= 1
            if cls.changes_left < 0:
                raise Killed

    def __init__(self, path, mesh, state):
        self.folder, self.mesh, self.state, self.run, self.step = RunFolder(path), mesh, state, None, 0
        self.values, self.spoiled, self.rankings = {}, set(), set()

    def good(self):
        return sorted({int(path.name[5:]) for path in self.folder.checkpoints.paths()} - self.spoiled)

    def scores(self, ranking):
        """Of the checkpoints that are there, higher for a better one."""
        (name, direction), steps = ranking, (int(path.name[5:]) for path in self.folder.checkpoints.paths())
        return {step: self.values[step][name] * {"max": 1, "min": -1}[direction] for step in steps}

    def resume(self, checkpoint):
        config = RunConfig(999, output_dir=str(self.folder.path), data=DataConfig("a", "b"), checkpoint=checkpoint)
        self.run, expected = None, max(self.good(), default=0)
        with self.folder.lock():
            job = Job("sft", object, config, 1, {"--data.val": ""}, lambda: Identity({}), None)
            newest, damaged = newest_good(self.folder.checkpoints.paths())
            start = plan_start(self.folder, job, newest, damaged)
            set_back_to_start(self.folder, job, start, damaged)
        self.step = start.checkpoint.step if start.checkpoint else 0
        assert self.step == expected
        assert [line["step"] for line in tiny.read_lines(self.folder.path / METRICS)] == [*range(1, self.step + 1)]
        self.spoiled = {step for step in self.spoiled if step <= self.step}
        self.rankings |= {checkpoint.ranking} if checkpoint.best in ("val/reward", "val/loss") else set()
        self.run = Run(config, self.mesh, self.folder, start.checkpoint, None, None, [], start.settings)

    def save(self, reward, loss, is_spoiled):
        def write_state(folder):
            shutil.copytree(self.state, folder, dirs_exist_ok=True)
            if is_spoiled:  # on its way to the disk
                zero_some(folder.parent)

        self.step += 1
        self.values[self.step] = metrics = {"val/reward": reward, "val/loss": loss}
        self.folder.append(METRICS, self.step, [metrics])
        begun = begin_checkpoint(
            self.run, self.step, metrics, write_state, lambda x: (x / "tokenizer.json").write_text("{}")
        )
        complete_checkpoint(self.run, begun, [], self.mesh)
        assert not is_spoiled
        assert self.good()[-1] == self.step

    def damage(self, kind, which):
        if len(good := self.good()) > 1:
            self.spoiled.add(step := good[-1 - which % len(good)])
            DAMAGE[kind](self.folder.path / "checkpoints" / f"step-{step:06d}")

    def do(self, action, args, kill_after):
        if action == "damage":
            return self.damage(*args)
        before, scores = self.good(), {ranking: self.scores(ranking) for ranking in self.rankings}
        best = {x: each[step] for x, each in scores.items() if (step := max(each, key=each.get)) in before}
        Store.changes_left = kill_after
        try:
            if action == "resume" or self.run is None:
                self.resume(args[0] if action == "resume" else CheckpointConfig(keep=1))
            if action == "save":
                self.save(*args)
        except (Killed, RunError, UsageError) as error:
            assert isinstance(error, Killed) or "val/rewrd" in str(error) or "read back" in str(error)
            self.run = None
        finally:
            Store.changes_left = None
        assert max(self.good(), default=0) >= max(before, default=0)
        assert all(
            Checkpoint.read(self.folder.path / f"checkpoints/step-{x:06d}").damage() is None for x in self.good()
        )
        for ranking, value in best.items():
            assert max(self.scores(ranking)[step] for step in self.good()) >= value


FLAGS = st.builds(
    CheckpointConfig,
    keep=st.integers(1, 3),
    best=st.sampled_from([None, "val/reward", "val/loss", "val/rewrd"]),
    best_is=st.sampled_from(["auto", "max", "min"]),
)
SAVE = st.tuples(st.integers(0, 5), st.integers(0, 5), st.sampled_from([False] * 7 + [True]))
ARGUMENTS = {
    "save": SAVE,
    "resume": st.tuples(FLAGS),
    "damage": st.tuples(st.sampled_from(list(DAMAGE)), st.integers(0, 2)),
}
EVENTS = st.sampled_from(["save", "save", "resume", "damage"]).flatmap(
    lambda action: st.tuples(st.just(action), ARGUMENTS[action], st.none() | st.integers(0, 40))
)


def interleave(scratch):
    dcp.save({"weight/w": torch.arange(1.0, 9999)}, checkpoint_id=scratch / "state", no_dist=True)
    sys.addaudithook(Store.count_change)
    with join(ParallelConfig()) as mesh:

        @settings(max_examples=60, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
        @given(FLAGS, st.lists(EVENTS, min_size=10))
        def check(flags, events):
            with tempfile.TemporaryDirectory(dir=scratch) as path:
                store = Store(path, mesh, scratch / "state")
                store.resume(flags)
                store.save(3, 3, False)
                for event in events:
                    store.do(*event)
                store.resume(CheckpointConfig())
                assert store.step > 0

        check()


def test_a_good_checkpoint_and_every_best_one_remain_through_saves_kills_damage_and_resumes(tmp_path):
    on_ranks(1, interleave, tmp_path)


@pytest.fixture(scope="module")
def flags(checkpoint, tmp_path_factory):
    """Of an SFT run whose validation is best in its first step, since it is on other text."""
    scratch = tmp_path_factory.mktemp("rows")
    given = {"model.name": checkpoint("qwen3"), "steps": 3, "optim.lr": 3e-2, "train.batch-size": 1, "val.every": 1}
    given |= {"data.train": tiny.write_rows(scratch / "train.jsonl", [{"text": "x" * 30}]), "checkpoint.every": 1}
    given |= {"data.val": tiny.write_rows(scratch / "val.jsonl", [{"text": "1234567890"}])}
    return lambda folder, *more: [*runs.spelled(given | {"output-dir": folder}), *more]


@pytest.fixture(scope="module")
def original(flags, tmp_path_factory):
    on_ranks(1, runs.train, flags(folder := tmp_path_factory.mktemp("run"), "--checkpoint.best", "val/loss"), "sft")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "run", symlinks=True))


def names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def test_the_lowest_loss_is_kept_through_a_typo_and_a_resume_without_the_flag(flags, run):
    assert min(tiny.read_lines(run / "metrics.jsonl")[1:], key=lambda line: line["val/loss"])["step"] == 1
    with pytest.raises(UsageError, match="val/lss is not a metric of this run; the nearest is val/loss"):
        on_ranks(1, runs.train, flags(run, "--steps", 4, "--checkpoint.best", "val/lss"), "sft")
    on_ranks(1, runs.train, flags(run, "--steps", 4, "--checkpoint.keep", 1), "sft")
    assert names(run) == ["best", "step-000001", "step-000004"]
    assert Checkpoint.read(run / "checkpoints" / "best").step == 1


@pytest.mark.parametrize("kind", ["cut", "zeros"])
def test_a_run_falls_back_to_the_last_good_checkpoint_and_says_so(flags, original, run, kind):
    DAMAGE[kind](run / "checkpoints" / "step-000003")
    on_ranks(2, runs.train, flags(run, "--steps", 4, "--checkpoint.keep", 1), "sft")
    assert "step-000003 is damaged (state/" in ranks.printed()
    assert "resumed after step 2" in ranks.printed()
    assert names(run) == ["best", "step-000001", "step-000003.damaged", "step-000004"]
    again, first = (tiny.read_lines(each / "metrics.jsonl")[3]["val/loss"] for each in (run, original))
    assert again == pytest.approx(first, rel=1e-4)


def test_a_run_with_no_good_checkpoint_is_refused_and_left_as_it_is(flags, run):
    for folder in run.glob("checkpoints/step-*"):
        DAMAGE["cut"](folder)
    before = names(run), (run / "metrics.jsonl").read_bytes()
    with pytest.raises(UsageError, match="there is no good one"):
        on_ranks(1, runs.train, flags(run, "--steps", 4), "sft")
    assert (names(run), (run / "metrics.jsonl").read_bytes()) == before


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("is_released", [False, True])
def test_no_damaged_checkpoint_is_exported(original, tmp_path, kind, is_released):
    source = ROOT / "tests" / "released" / "4aa353e" / "sft" if is_released else original
    DAMAGE[kind](folder := shutil.copytree(source / "checkpoints" / "step-000002", tmp_path / "step"))
    with pytest.raises(UsageError, match="step is damaged"):
        export_model(ExportConfig(str(folder), str(tmp_path / "model")))
    assert not (tmp_path / "model").exists()


def test_sound_weights_are_exported_from_beside_a_damaged_optimizer_state(run, tmp_path, capsys):
    zero_some(run / "checkpoints" / "step-000003", "exp_avg/")
    export_model(ExportConfig(str(run), str(tmp_path / "model")))
    assert "step-000003 is damaged" in capsys.readouterr().out
    weights = (load_file(each / "model.safetensors") for each in (tmp_path / "model", run / "hf"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_a_changed_digit_in_the_manifest_is_damage(run):
    manifest = run / "checkpoints" / "step-000003" / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"step": 3', '"step": 1'))
    newest, (error,) = newest_good(RunFolder(run).checkpoints.paths())
    assert newest.path.name == "step-000002"
    assert "step-000003 is damaged (checkpoint.json fails its checksum)" in str(error)


@pytest.mark.parametrize("name", ["counts.json", "position.npz"])
def test_a_damaged_file_that_only_a_resume_needs_does_not_hinder_an_export(run, tmp_path, name):
    folder = run / "checkpoints" / "step-000003"
    (folder / "state" / name).write_bytes(b"")
    assert Checkpoint.read(folder).damage() == f"state/{name} fails its checksum"
    export_model(ExportConfig(str(run), str(tmp_path / "model")))
    weights = (load_file(each / "model.safetensors") for each in (tmp_path / "model", run / "hf"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_lines_after_a_blank_or_foreign_one_stay(flags, run):
    first, *rest = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text(edited := "".join([first, "\n", "# a note\r\n", *rest]))
    on_ranks(1, runs.train, flags(run, "--steps", 4), "sft")
    *kept, last = (run / "metrics.jsonl").read_text().splitlines()
    assert (kept, json.loads(last)["step"]) == (edited.splitlines(), 4)


def merge_an_adapter(folder):
    """It changes only bytes near the file's end, which the sample of the file does not reach."""
    weights = load_file(folder / "model.safetensors")
    projection = weights["model.layers.1.self_attn.v_proj.weight"]
    projection[len(projection) // 2 :] += 1e-3
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def swap_two_tokens(folder):
    stored = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    vocabulary["q"], vocabulary["z"] = vocabulary["z"], vocabulary["q"]
    (folder / "tokenizer.json").write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (merge_an_adapter, r"--model.name \(by its weights\)"),
        (swap_two_tokens, "vocabulary or chat template"),
        (lambda folder: tiny.write_tokenizer(folder, tiny.CHATML + " "), "vocabulary or chat template"),
    ],
)
def test_a_model_that_is_nearly_the_same_is_another(checkpoint, flags, run, tmp_path, change, message):
    change(model := shutil.copytree(checkpoint("qwen3"), tmp_path / "model"))
    with pytest.raises(UsageError, match=f"holds a run with another .*{message}"):
        on_ranks(1, runs.train, flags(run, "--steps", 4, "--model.name", model), "sft")


def test_a_lock_that_cannot_be_written_is_named(flags, run):
    (run / "lock").unlink()
    (run / "lock").mkdir()  # root could write to any file
    with pytest.raises(UsageError, match=r"--output-dir .*cannot write .*lock"):
        on_ranks(1, runs.train, flags(run, "--steps", 4), "sft")


def test_a_bit_that_marks_a_tensors_values_as_a_folder_is_damage(tmp_path):
    dcp.save({"only": torch.ones(9)}, checkpoint_id=tmp_path / "state", no_dist=True)
    stored = bytearray(tensors_of(tmp_path).read_bytes())
    stored[stored.rindex(b"archive/data/0") - 8] ^= 0x10  # its attributes, in the archive's directory
    tensors_of(tmp_path).write_bytes(stored)
    assert "fails its checksum" in integrity.find_damage(tmp_path, integrity.checksums(tmp_path))


def test_no_flipped_bit_in_a_records_directory_passes_the_check_and_then_fails_to_load(tmp_path):
    dcp.save({"only": torch.ones(9)}, checkpoint_id=tmp_path / "state", no_dist=True)
    sums = integrity.checksums(tmp_path)
    sound = tensors_of(tmp_path).read_bytes()
    passed = 0
    for place in range(sound.rindex(b"PK\1\2"), len(sound)):  # the last entry, and the archive's end
        for bit in (0x01, 0x20):
            stored = bytearray(sound)
            stored[place] ^= bit
            tensors_of(tmp_path).write_bytes(stored)
            if integrity.find_damage(tmp_path, sums) is None:
                assert torch.load(io.BytesIO(stored)).tolist() == [1] * 9
                passed += 1
    assert passed  # such as a date


def test_each_record_is_read_as_an_archive_of_its_own(tmp_path, monkeypatch):
    """Newer releases of Python's zipfile follow an archive's offsets from the file's start, into an earlier record."""
    dcp.save({"first": torch.zeros(9), "second": torch.ones(9)}, checkpoint_id=tmp_path / "state", no_dist=True)
    seen = []

    def open_archive(file, archive=zipfile.ZipFile):
        seen.append(file.read())
        return archive(file)

    monkeypatch.setattr(zipfile, "ZipFile", open_archive)
    assert integrity.find_damage(tmp_path, integrity.checksums(tmp_path)) is None
    assert sorted(torch.load(io.BytesIO(record)).sum().item() for record in seen) == [0, 9]
