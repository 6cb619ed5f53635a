"""The inputs of a program that trains on given text."""

import itertools
from dataclasses import dataclass

import numpy as np

from spmd_rl.batch import Sequence
from spmd_rl.config import SupervisedConfig
from spmd_rl.data.examples import Example, load_examples
from spmd_rl.inputs.common import ROWS_SHOWN, Inputs, checked_model, checked_quantization, fetch_weights
from spmd_rl.plan.footprint import Workload
from spmd_rl.system.terminal import say


@dataclass(frozen=True)
class ExampleInputs(Inputs[Example]):
    def show_rows(self) -> None:
        """The first rows as the model would see them."""
        for example in itertools.islice(self.train, ROWS_SHOWN):
            sides = [""] if len(example.sequences) == 1 else [", chosen", ", rejected"]
            for side, sequence in zip(sides, example.sequences, strict=True):
                counts = f"{len(sequence.tokens)} tokens; the {sequence.trained.sum()} within [[ ]] are trained"
                say(f"\n--- row {example.index + 1}{side} ({counts})\n{self._marked(sequence)}")

    def _marked(self, sequence: Sequence) -> str:
        runs = np.split(sequence.tokens, np.flatnonzero(np.diff(sequence.trained)) + 1)  # the first is never trained
        texts = (self.tokenizer.decode(run.tolist(), special=True) for run in runs)
        return "".join(f"[[{text}]]" if at % 2 else text for at, text in enumerate(texts))


def checked_examples(config: SupervisedConfig, pairs: bool) -> ExampleInputs:
    """Read the inputs, or raise `UsageError`."""
    model, tokenizer = checked_model(config)
    limit = min(model.context_length, config.data.max_tokens or model.context_length)
    train = load_examples(config.data, tokenizer, limit, pairs)
    val = load_examples(config.data, tokenizer, limit, pairs, validation=True) if config.data.val else None
    quantization = checked_quantization(config, model, tokenizer, train)
    fetch_weights(config, model)
    rows, longest = config.train.batch_size, max(train.longest, (val or train).longest)
    workload = Workload(rows, rows * (1 + pairs), longest, 0, None, usual_share=float(np.mean(train.lengths)) / longest)
    return ExampleInputs(model, tokenizer, train, val, workload, quantization)
