"""What a checkpoint holds, reading it in another layout, which ones are kept, and the export."""

import json
import math
import pickle
import pickletools
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoTokenizer

from spmd_rl import ExportConfig, export_model
from spmd_rl.config import CheckpointConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.model.read import StoredWeights
from spmd_rl.storage.checkpoints import Checkpoint, Checkpoints
from spmd_rl.trainer.slices import Box, join_boxes

from support import oracle, runs, tiny
from support.ranks import on_ranks
from support.training import ADAM, KINDS, adam_updates, mixed_batch, stored, update_and_save


@given(st.lists(st.integers(1, 5), min_size=1, max_size=2), st.integers(0, 30), st.integers(0, 30))
def test_the_boxes_of_a_range_hold_exactly_its_values(shape, start, end):
    whole, corner = np.arange(8 ** len(shape)).reshape([8] * len(shape)), (2, 1)[: len(shape)]

    def values(corner, shape):
        return whole[tuple(slice(at, at + size) for at, size in zip(corner, shape, strict=True))].ravel().tolist()

    buffer = [None] * 3 + values(corner, shape)
    parts = list(Box("x", whole.shape, corner, tuple(shape), 3).within(start, end))
    assert len(parts) <= 3
    assert all(values(part.corner, part.shape) == buffer[part.start : part.end] for part in parts)
    assert all(
        part.places(torch.arange(part.end - part.start)).tolist() == buffer[part.start : part.end] for part in parts
    )
    assert [x for part in parts for x in values(part.corner, part.shape)] == buffer[max(start, 3) : end]


@given(st.integers(1, 5), st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(0, 60), st.integers(0, 150))
def test_interleaved_heads_make_few_records_with_exactly_their_values(groups, rows_in_group, start, end):
    width = 3
    wholes = [1000 * number + torch.arange(groups * rows * width) for number, rows in enumerate(rows_in_group)]
    wholes = [whole.view(-1, width) for whole in wholes]
    boxes = []
    buffer = torch.empty(0, dtype=torch.long)
    for group in range(groups):
        for number, rows in enumerate(rows_in_group):
            box = Box(str(number), tuple(wholes[number].shape), (group * rows, 0), (rows, width), len(buffer))
            boxes += box.within(start, end)
            buffer = torch.cat([buffer, wholes[number][group * rows : (group + 1) * rows].flatten()])

    records = join_boxes(boxes)
    covered = []
    for record in records:
        (row, column), (rows, columns) = record.box.corner, record.box.shape
        values = record.runs_in(buffer[record.box.start : record.end]).reshape(rows, columns)
        assert values.equal(wholes[int(record.box.name)][row : row + rows, column : column + columns])
        covered += values.flatten().tolist()
    assert sorted(covered) == sorted(buffer[start:end].tolist())
    assert len(records) <= len(wholes) + 4  # each end of the range may cut a head, and a row


def test_one_rank_stores_each_tensor_in_one_record_however_many_heads_it_has(checkpoint, tmp_path):
    on_ranks(1, update_and_save, checkpoint("llama-narrow"), {}, None, {tmp_path: 0})
    index = pickle.loads((tmp_path / "state" / ".metadata").read_bytes())
    tensors = [entry for name, entry in index.state_dict_metadata.items() if name.endswith("_proj.weight")]
    assert {len(entry.chunks) for entry in tensors} == {1}


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("deep", [(3, {}), (4, {"tp": 2, "pp": 2}), (2, {"pp": 2, "vpp": 2}), (1, {})]),
        ("qwen2", [(2, {"tp": 2}), (2, {"cp": 2})]),
        ("moe", [(4, {"ep": 2}), (2, {"tp": 2}), (4, {"pp": 2, "ep": 2}), (1, {})]),
        ("hybrid", [(3, {}), (2, {"tp": 2}), (4, {"pp": 2, "ep": 2})]),
    ],
)
def test_each_layout_reads_what_another_wrote_and_goes_on_as_plain_adam_does(checkpoint, tmp_path, name, layouts):
    folder, last = checkpoint(name), None
    before = dict(StoredWeights.of_files([folder / "model.safetensors"]))
    for update, (ranks, layout) in enumerate(layouts, 1):
        loaded, updated = tmp_path / f"loaded{update}", tmp_path / f"updated{update}"
        on_ranks(ranks, update_and_save, folder, layout, last, {loaded: 0, updated: 1})
        if last is not None:
            torch.testing.assert_close(stored(loaded), stored(last), atol=0, rtol=0)
            before = stored(last)["weight"]
        assert json.loads((loaded / "state" / "counts.json").read_text())["adam_steps"] == update - 1

        found, wanted = stored(updated), adam_updates(folder, mixed_batch(), update, **ADAM)
        for kind in KINDS[1:]:
            oracle.assert_same_gradients(found[kind], wanted[kind], 1e-3)
        moved = ({key: each["weight"][key] - before[key] for key in before} for each in (found, wanted))
        oracle.assert_same_gradients(*moved, 1e-3)
        last = updated


def test_bf16_resumes_bit_for_bit_from_its_fp32_masters_with_the_optimizer_offloaded(checkpoint, tmp_path):
    folder, (half, whole, resumed) = checkpoint("qwen3-bf16"), (tmp_path / x for x in ("half", "whole", "resumed"))
    straight = on_ranks(2, update_and_save, folder, {}, None, {half: 2, whole: 2}, dtype="bf16", offload=True)
    again = on_ranks(2, update_and_save, folder, {}, half, {resumed: 2}, dtype="bf16", offload=True)
    torch.testing.assert_close((again, stored(resumed)), (straight, stored(whole)), atol=0, rtol=0)


def test_the_newest_and_the_best_are_kept_and_an_unfinished_one_counts_for_nothing(tmp_path):
    checkpoints, ranking = Checkpoints(tmp_path), CheckpointConfig(best="val/loss").ranking
    for step, loss in enumerate([3.0, 1.0, None, 1.0, 2.0, 2.0], 1):
        checkpoints.commit(checkpoints.seal(checkpoints.begin(step, {"val/loss": loss}, 1, 0)), 2, [ranking])
    assert [each.step for each in checkpoints.whole()] == [2, 5, 6]
    assert (tmp_path / "best").resolve().name == "step-000002"

    unfinished = checkpoints.seal(checkpoints.begin(7, {"val/loss": 0.0}, 1, 0))
    assert (checkpoints.newest().step, checkpoints.best(ranking).step) == (6, 2)
    checkpoints.commit(unfinished, 2, [ranking])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best", "step-000006", "step-000007"]


@pytest.mark.parametrize(
    ("metric", "given", "direction"),
    [
        *[(name, "auto", "min") for name in ("val/loss", "loss", "val/reverse_kl", "val/completion/truncated")],
        *[(name, "auto", "max") for name in ("val/reward", "val/accuracy", "val/reward/no_loss")],
        ("val/loss", "max", "max"),
    ],
)
def test_the_best_end_of_a_metric_follows_its_name_unless_it_is_given(metric, given, direction):
    assert CheckpointConfig(best=metric, best_is=given).ranking == (metric, direction)


def test_a_later_format_is_refused_with_both_versions(tmp_path):
    (tmp_path / "step-000001").mkdir()
    (tmp_path / "step-000001" / "checkpoint.json").write_text('{"format_version": 99, "spmd_rl": "9.0"}')
    with pytest.raises(UsageError, match=r"format version 99, from spmd_rl 9\.0; .* reads up to version 2"):
        Checkpoints(tmp_path).newest()


@pytest.fixture(scope="module")
def finished(checkpoint, tmp_path_factory):
    """An MoE run at TP 2 x EP 2 that keeps its last checkpoint and its best."""
    scratch = tmp_path_factory.mktemp("finished")
    more = "--parallel.tp", 2, "--parallel.ep", 2, "--data.val", scratch / "train.jsonl", "--val.every", 1, "--steps", 4
    more += "--checkpoint.keep", 1, "--checkpoint.best", "val/reward", "--checkpoint.best-is", "min"
    on_ranks(2, runs.train, runs.flags(checkpoint("moe"), scratch, *more))
    return scratch / "run"


def test_the_best_validation_is_saved_off_the_cadence(finished):
    lines = tiny.read_lines(finished / "metrics.jsonl")[1:]
    best = min(lines, key=lambda line: line["val/reward"])["step"]
    assert best < 4
    assert [each.step for each in Checkpoints(finished / "checkpoints").whole()] == [best, 4]
    assert Checkpoint.read(finished / "checkpoints" / "best").step == best


def test_an_export_is_the_final_model_as_bridge_gathered_it(finished, tmp_path):
    export_model(ExportConfig(str(finished), str(tmp_path / "newest")))
    weights, wanted = (load_file(folder / "model.safetensors") for folder in (tmp_path / "newest", finished / "hf"))
    torch.testing.assert_close(weights, wanted, atol=0, rtol=0)
    assert weights["lm_head.weight"].shape[0] == 61
    assert AutoTokenizer.from_pretrained(tmp_path / "newest").chat_template == tiny.CHATML

    export_model(ExportConfig(str(finished / "checkpoints" / "best"), str(tmp_path / "best"), "bf16"))
    assert {x.dtype for x in load_file(tmp_path / "best" / "model.safetensors").values()} == {torch.bfloat16}
    best, newest = (oracle.scores(oracle.load(tmp_path / x), mixed_batch())[0] for x in ("best", "newest"))
    assert 0.05 < (best - newest).abs().mean() < math.inf

    with pytest.raises(UsageError, match="exists and is not an empty folder"):
        export_model(ExportConfig(str(finished), str(tmp_path / "best")))
    with pytest.raises(UsageError, match="neither a checkpoint nor"):
        export_model(ExportConfig(str(tmp_path), str(tmp_path / "other")))


def test_a_damaged_checkpoint_is_named_and_leaves_no_export(checkpoint, finished, tmp_path):
    damaged = shutil.copytree(finished / "checkpoints" / "step-000004", tmp_path / "damaged")
    for part in damaged.glob("state/*.distcp"):
        part.write_bytes(part.read_bytes()[:1000])
    with pytest.raises(UsageError, match=r"damaged is damaged .*is cut short"):
        export_model(ExportConfig(str(damaged), str(tmp_path / "model")))
    assert [path.name for path in tmp_path.iterdir()] == ["damaged"]
    with pytest.raises(RunError, match=r"cannot read the checkpoint .*damaged.*move it away"):
        on_ranks(1, update_and_save, checkpoint("moe"), {}, damaged, {})


def test_a_checkpoint_names_no_class_of_ours_or_megatrons(finished):
    state = finished / "checkpoints" / "step-000004" / "state"
    words = {word for _, word, _ in pickletools.genops((state / ".metadata").read_bytes()) if isinstance(word, str)}
    assert "torch.distributed.checkpoint.metadata" in words
    assert not [word for word in words if word.startswith(("spmd_rl", "megatron"))]
    assert not any(
        b"spmd_rl" in path.read_bytes() or b"megatron" in path.read_bytes() for path in state.glob("*.distcp")
    )
