"""What the libraries define while they are imported quickly still does its work."""

import subprocess
import sys

import torch

from spmd_rl.compat import quick_imports


def test_a_function_is_compiled_once_at_its_first_call_and_with_its_options(monkeypatch):
    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)  # an import of the generator on a CPU sets it
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    compile_later = quick_imports.compile_at_first_call(backend=backend, fullgraph=True)
    double = compile_later(lambda values: values * 2)
    outer = compile_later(lambda values: double(values) + 1)
    assert graphs == []
    assert [outer(torch.tensor([value])).item() for value in (1.0, 5.0)] == [3, 11]
    assert len(graphs) == 1


def test_an_operators_source_is_named_as_torch_names_it():
    from torch._library.utils import get_source

    assert quick_imports.name_caller(1) == get_source(1)


def test_transformers_imports_scipy_only_when_it_calls_it():
    program = """
import sys, torch
from spmd_rl.compat.quick_imports import importing_quickly
original = torch.compile
with importing_quickly():
    from transformers.loss.loss_for_object_detection import linear_sum_assignment
print("scipy.optimize" in sys.modules, torch.compile is original, linear_sum_assignment([[5, 1], [1, 5]])[1])
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False True [1 0]"
