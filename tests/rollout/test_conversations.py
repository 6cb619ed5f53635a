"""A sample of several contexts, and how an agent's calls come to be one."""

import numpy as np
import pytest
import torch

from spmd_rl.batch import Batch, Completion, Request, Sequence
from spmd_rl.config import ModelConfig
from spmd_rl.data.prompts import Prompt
from spmd_rl.data.readers import Row
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.envs.chat_api import ChatCall, Refusal
from spmd_rl.losses import LikelihoodLoss
from spmd_rl.model.families import find_model
from spmd_rl.rollout.conversations import Budget, Conversations
from spmd_rl.rollout.episodes import Task
from spmd_rl.system.distributed import join

from support import oracle, tiny
from support.ranks import on_ranks
from support.training import new_trainer


def gradients(folder, batch):
    with join() as mesh:
        (trainer := new_trainer(folder, mesh)).forward_backward(batch, LikelihoodLoss(batch))
        return trainer.gradients()


@pytest.mark.parametrize("name", ["qwen3", "hybrid-dense"])
def test_each_context_of_a_sample_sees_only_itself(checkpoint, name):
    parts = [
        Sequence.of(x[:-3], x[-3:])
        for x in ([9, 8, 7, 6, 5, 20], [11, 12, 13, 14], [9, 8, 7, 6, 21, 22], [9, 8, 7, 30, 31])
    ]
    found = on_ranks(
        1, gradients, checkpoint(name), Batch((Sequence.of_contexts(parts[:2]), Sequence.of_contexts(parts[2:])))
    )[0]
    model = oracle.load(checkpoint(name))
    oracle.assert_same_gradients(
        found, oracle.gradients(model, -torch.mean(oracle.scores(model, Batch(tuple(parts)))[0]))
    )


@pytest.fixture
def talk(tmp_path):
    """Makes a call whose reply has this text."""
    tokenizer = Tokenizer(
        find_model(ModelConfig(str(tiny.write_talker(tmp_path / "m", ["<think></think> user assistant b c d"], []))))
    )
    task = Task(Prompt(Row(0, "", {}), [], "", np.zeros(0, np.int64)), Request(np.zeros(0, np.int64), 99, 0), 0)

    def call(text, *contents):
        messages = [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(contents)]
        turn = call.own.begin(asked := ChatCall.of("", {"messages": messages}))
        call.own.sampling.remove(turn)
        ids = np.array([*tokenizer.encode([text], [True])[0], tokenizer.end_of_turn])
        return call.own.answer(turn, asked, Completion(ids, np.zeros(len(ids), np.float32), False)).message

    call.own, call.decode = Conversations(task, tokenizer, Budget(9, 200, 150)), tokenizer.decode
    return call


def test_reasoning_comes_apart_and_stays_in_the_context_though_the_agent_drops_it(talk):
    assert talk("<think>b</think> c", "a") == {"role": "assistant", "content": "c", "reasoning_content": "b"}
    assert talk("<think>d", "a", "c", "a")["content"] == ""
    episode = talk.own.episode()
    assert not episode.others
    assert talk.decode(episode.tokens[episode.trained].tolist()) == "<think>b</think> c<think>d"


def test_an_edited_reply_begins_a_conversation_until_the_episodes_tokens_are_spent(talk):
    talk("b", "a")
    talk("c", "a", "d", "a")
    sequence = talk.own.episode().sequence
    assert (len(sequence.contexts), talk.decode(sequence.tokens[sequence.trained].tolist())) == (2, "bc")
    with pytest.raises(Refusal, match=r"--env\.max-tokens"):
        talk("c", "a" * 140)
