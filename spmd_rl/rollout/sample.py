"""A sample, from its start to its score, and the group of samples that share a prompt.

A sample only ever appends to its token ids. What was sampled is never rendered or tokenized again.
"""

import enum
import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from spmd_rl.batch import (
    Completion,
    Floats,
    Ints,
    Picture,
    Request,
    Routes,
    Sequence,
    concatenate_ids,
    concatenate_masks,
)
from spmd_rl.data.chat import Chat, Messages
from spmd_rl.data.prompts import Prompt
from spmd_rl.envs.reward import Reward
from spmd_rl.rewards.score import Score


@dataclass(frozen=True, eq=False)
class Observation:
    """What the model reads between two turns: the answer of a tool, an environment or an agent, in its template."""

    tokens: Ints


@dataclass(frozen=True, eq=False)
class ResumedCompletion(Completion):
    """An episode's turn that a lag has interrupted. A context keeps its `parts`, since each has a step of its own."""

    parts: tuple[Completion, ...] = ()

    @classmethod
    def of(cls, parts: list[Completion]) -> "ResumedCompletion":
        last = parts[-1]
        tokens = concatenate_ids(part.tokens for part in parts)
        logprobs = np.concatenate([part.logprobs for part in parts])
        masks = concatenate_masks([(part.masks, len(part.tokens)) for part in parts])
        return cls(tokens, logprobs, last.truncated, last.routes, last.step, masks, tuple(parts))


@dataclass(eq=False)
class Context:
    """One stream of tokens, which only grows.

    A turn is a run of completions. It has several if the engine was interrupted, by a lag or by work stealing.
    """

    prompt: Ints
    pieces: list[Completion | Observation] = field(default_factory=list)
    routes: Routes | None = None  # the last completion's, which has those of all tokens before it
    pictures: tuple[Picture, ...] = ()  # of the prompt and the observations

    def add_completion(self, completion: Completion) -> None:
        if isinstance(completion, ResumedCompletion):
            for part in completion.parts:
                self.add_completion(part)
            return
        self.routes = completion.routes
        if completion.routes is not None:
            completion = replace(completion, routes=None)
        self.pieces.append(completion)

    def add_observation(self, tokens: Ints, pictures: tuple[Picture, ...] = ()) -> None:
        self.pieces.append(Observation(tokens))
        self.pictures += pictures

    @property
    def length(self) -> int:
        return len(self.prompt) + sum(len(piece.tokens) for piece in self.pieces)

    @property
    def tokens(self) -> Ints:
        if not self.pieces:  # no copy, so that the requests of a group are pickled with one prompt
            return self.prompt
        return concatenate_ids([self.prompt, *(piece.tokens for piece in self.pieces)])

    @property
    def sequence(self) -> Sequence:
        """The tokens, of which exactly the completions are trained."""
        is_sampled = [isinstance(piece, Completion) for piece in self.pieces]
        lengths = [len(piece.tokens) for piece in self.pieces]
        trained = np.repeat([False, *is_sampled], [len(self.prompt), *lengths])
        masks = [(piece.masks, len(piece.tokens)) for piece in self.pieces if isinstance(piece, Completion)]
        return Sequence(self.tokens, trained, masks=concatenate_masks(masks), pictures=self.pictures)

    @property
    def turns(self) -> int:
        """The turns that have been sampled, even in part. The one after a last observation is not among them."""
        kinds = [kind for kind, _ in itertools.groupby(self.pieces, type)]
        return kinds.count(Completion)

    @property
    def last_turn(self) -> Ints:
        """The tokens of the last turn."""
        return concatenate_ids(piece.tokens for piece in self.pieces[self._last_turn_start() :])

    @property
    def before_last_turn(self) -> Ints:
        """The tokens that lead up to the last turn: the last observation, or else the prompt."""
        start = self._last_turn_start()
        return self.pieces[start - 1].tokens if start else self.prompt

    def _last_turn_start(self) -> int:
        start = len(self.pieces)
        while start and isinstance(self.pieces[start - 1], Completion):
            start -= 1
        return start


class Interruption(enum.Enum):
    """What has ended an episode before its environment or its agent did."""

    LIMIT = enum.auto()  # one of the run's limits; an agent's own `max_tokens` is none
    LOST = enum.auto()  # its process has timed out, died or raised an exception


@dataclass(frozen=True)
class Finish:
    """How a sample has ended."""

    reason: str  # its `finish_reason`. An environment may give any, so this does not tell whether it has failed
    interruption: Interruption | None = None
    error: str | None = None  # the traceback, if an exception has ended it


@dataclass
class Dialogue:
    """An episode as messages, for reward functions and for the logs. A single turn's stays empty."""

    opening: Chat | None = None  # its first messages, with its tools and its template's switches
    messages: Messages = field(default_factory=list)  # all later ones
    transcript: Messages = field(default_factory=list)  # an agent's, of all its contexts, as they came
    tool_calls: int = 0
    tool_errors: int = 0  # calls that were broken, or answered with "Error"

    @property
    def first_messages(self) -> Messages:
        return self.opening.messages if self.opening else []

    def count_tool_errors(self, answers: Messages) -> None:
        """Count the results among these messages that report an error."""
        for message in answers:
            if message["role"] == "tool" and message["content"].startswith("Error"):
                self.tool_errors += 1


@dataclass(eq=False)
class Sample:
    """One answer to a prompt: a single turn, an episode with an environment, or a run of an agent."""

    seed: int
    max_new_tokens: int  # after a context's prompt, observations included
    wants_routes: bool
    contexts: list[Context]  # only an agent may have several. None of them attends to another
    last_context: int = 0  # the index of the one with the latest turn, which the built-in rewards read
    dialogue: Dialogue = field(default_factory=Dialogue)
    env_reward: float | None = None  # the sum of what its environment or its agent has given; NaN if that is missing
    env_parts: dict[str, float] = field(default_factory=dict)  # what it has given of that under names
    finish: Finish | None = None  # None while it is under way
    score: Score | None = None  # None until its group has been scored

    def copy(self) -> "Sample":
        """A copy that can grow without changing this sample."""
        contexts = [replace(context, pieces=list(context.pieces)) for context in self.contexts]
        dialogue = replace(
            self.dialogue, messages=list(self.dialogue.messages), transcript=list(self.dialogue.transcript)
        )
        return replace(self, contexts=contexts, dialogue=dialogue, env_parts=dict(self.env_parts))

    def begin_context(self, prompt: Ints, pictures: tuple[Picture, ...] = ()) -> Context:
        """Add a context. If nothing has been sampled yet, it takes the place of the one with the row's prompt."""
        if not self.turns:
            self.contexts.clear()
        self.contexts.append(Context(prompt, pictures=pictures))
        return self.contexts[-1]

    def add_reward(self, reward: Reward | None) -> None:
        """Add what its environment or its agent has returned."""
        if reward is None:
            return
        self.env_reward = (self.env_reward or 0.0) + reward.total
        for name, part in reward.parts.items():
            self.env_parts[name] = self.env_parts.get(name, 0.0) + part

    def turn_seed(self, turn: int) -> int:
        """The seed of an episode's turn with this index."""
        return int(np.random.SeedSequence([self.seed, turn]).generate_state(1, np.uint64)[0]) >> 1

    def request_for_rest(self) -> Request:
        """The request for what a single turn still lacks.

        A token's randomness follows from the seed and its position, so the turn goes on as it would have.
        """
        (context,) = self.contexts
        count = context.length - len(context.prompt)
        room = self.max_new_tokens - count
        return Request(context.tokens, room, self.seed, self.wants_routes, sampled=count, pictures=context.pictures)

    def restore_turn(self, tokens: Ints, logprobs: Floats, steps: NDArray[np.int32]) -> None:
        """Make a single turn what it was on another engine or in a checkpoint, from its `sampled_...` arrays."""
        context = Context(self.contexts[0].prompt, pictures=self.contexts[0].pictures)
        starts = np.flatnonzero(np.diff(steps, prepend=-1)).tolist()
        for start, end in itertools.pairwise([*starts, len(tokens)]):
            context.add_completion(Completion(tokens[start:end], logprobs[start:end], step=int(steps[start])))
        self.contexts = [context]

    @property
    def completions(self) -> list[Completion]:
        """All that was sampled, context after context."""
        pieces = itertools.chain.from_iterable(context.pieces for context in self.contexts)
        return [piece for piece in pieces if isinstance(piece, Completion)]

    @property
    def sampled_tokens(self) -> Ints:
        return concatenate_ids(completion.tokens for completion in self.completions)

    @property
    def sampled_logprobs(self) -> Floats:
        """[sampled tokens] Each one's logprob, under the weights that sampled it."""
        return np.concatenate([np.empty(0, np.float32), *(completion.logprobs for completion in self.completions)])

    @property
    def sampled_steps(self) -> NDArray[np.int32]:
        """[sampled tokens] The step in which each was sampled."""
        completions = self.completions
        steps = np.array([completion.step for completion in completions], np.int32)
        return steps.repeat([len(completion.tokens) for completion in completions])

    @property
    def sequence(self) -> Sequence:
        """The sample as the trainer takes it."""
        if len(self.contexts) == 1:
            return self.contexts[0].sequence
        return Sequence.of_contexts([context.sequence for context in self.contexts])

    @property
    def routes(self) -> Routes | None:
        """The experts of the tokens of `sequence`, if they were recorded. A context's last token needs none."""
        if len(self.contexts) == 1:
            return self.contexts[0].routes
        padded = []
        for context in self.contexts:
            if context.routes is None:
                return None
            padded.append(np.pad(context.routes, ((0, 1), (0, 0), (0, 0))))
        return np.concatenate(padded)

    @property
    def turns(self) -> int:
        return sum(context.turns for context in self.contexts)

    @property
    def finish_reason(self) -> str | None:
        return self.finish.reason if self.finish else None

    @property
    def error(self) -> str | None:
        return self.finish.error if self.finish else None

    @property
    def is_at_limit(self) -> bool:
        """Whether one of the run's limits has ended its episode."""
        return self.finish is not None and self.finish.interruption is Interruption.LIMIT

    @property
    def is_lost(self) -> bool:
        """Whether its episode's process has timed out, died or raised an exception."""
        return self.finish is not None and self.finish.interruption is Interruption.LOST

    @property
    def has_env_reward(self) -> bool:
        """Whether its environment or its agent has given it a number."""
        return self.env_reward is not None and not math.isnan(self.env_reward)

    @property
    def has_failed(self) -> bool:
        """Whether its episode has raised an exception, or was interrupted before it was given any reward."""
        if self.error is not None:
            return True
        return self.finish is not None and self.finish.interruption is not None and not self.has_env_reward


@dataclass(eq=False)
class Group:
    """The samples of one prompt, whose rewards are compared."""

    place: int  # in the order of the run's rows, over all epochs
    step: int  # that started it
    prompt: Prompt
    samples: list[Sample]

    def copy(self) -> "Group":
        return replace(self, samples=[sample.copy() for sample in self.samples])

    @property
    def is_complete(self) -> bool:
        return all(sample.finish is not None for sample in self.samples)

    @property
    def is_scored(self) -> bool:
        return self.samples[0].score is not None

    @property
    def env_seed(self) -> int:
        """The seed of all its episodes' processes, since they must face the same task."""
        return self.samples[0].seed


def samples_of(groups: list[Group]) -> list[Sample]:
    """All their samples, group after group."""
    return [sample for group in groups for sample in group.samples]


def scores_of(samples: list[Sample]) -> list[Score]:
    """The scores of samples that have all been scored."""
    scores = [sample.score for sample in samples if sample.score is not None]
    assert len(scores) == len(samples)
    return scores
