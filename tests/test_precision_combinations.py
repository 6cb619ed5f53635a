"""fp16 and FP8 products beside every value of every feature. The exact checks of test_combinations.py need fp32."""

import math

import pytest
from test_combinations import QUICK, reward_model  # noqa: F401

from support import combined_runs, features, tiny
from support.ranks import on_ranks

pytestmark = pytest.mark.slow

# Each one's options, the largest mismatch that it explains in the tiny models, and what stands in for a refused value.
PRECISIONS = {
    "fp16": ({"model.dtype": "fp16"}, 1.01, {("family", "gemma3"): "qwen3"}),
    "fp8": ({"train.products": "fp8"}, 1.5, {("lora", True): False}),
}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", QUICK, ids=lambda case: features.name_of(case.items()))
def test_every_feature_works_with_it(case, precision, checkpoint, reward_model, tmp_path):  # noqa: F811
    changes, largest_mismatch, replacements = PRECISIONS[precision]
    case = {name: replacements.get((name, value), value) for name, value in case.items()}
    options = combined_runs.options_of(case, tmp_path, checkpoint, reward_model) | changes
    if case["family"] in features.WITH_EXPERTS and case["algorithm"] not in features.SUPERVISED:
        options["model.router-replay"] = []  # or a rounding error could send a token to another expert
    on_ranks(combined_runs.rank_count(case), combined_runs.run_case, case, options, tmp_path)
    _, *steps = tiny.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert steps[-1]["val/rows"] == combined_runs.VAL_ROWS
    assert 0 < max(line["grad_norm"] for line in steps) < math.inf
    for line in steps:
        assert line["skipped_updates"] == 0
        assert (line.get("mismatch/mult_prob_error") or 1) < largest_mismatch
        assert ("loss_scale" in line) == (precision == "fp16")
