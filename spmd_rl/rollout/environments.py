"""Episodes with an environment: the model takes a turn, the environment answers, and so on."""

import contextlib
from dataclasses import dataclass, replace

import jinja2
import numpy as np

from spmd_rl.batch import Completion, Request
from spmd_rl.data.chat import Chat, Malformed, Message, Messages, Tools, without_keys
from spmd_rl.data.picture_marks import FILES, fields_for_users, files_in, files_marked_in, messages_for_users
from spmd_rl.data.picture_processor import RefusedShape
from spmd_rl.data.portion import chat_of
from spmd_rl.data.prompts import Prompt
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.data.tool_rounds import order_results, with_ids_of
from spmd_rl.data.toolcalls import parse_reply
from spmd_rl.envs.pool import NO_REPLY, EpisodeProcess, Pool, ProcessLost, UserCodeError
from spmd_rl.errors import RunError
from spmd_rl.rollout.episode_errors import fail_or_stop
from spmd_rl.rollout.episodes import Generate
from spmd_rl.rollout.sample import Finish, Group, Interruption, Sample


@dataclass(frozen=True)
class EnvironmentPlayer:
    """Plays episodes with `--env.name`, `--env.tools`, `--env.gym`, reasoning-gym or OpenEnv."""

    pool: Pool
    tokenizer: Tokenizer
    max_turns: int
    max_prompt_tokens: int

    async def play(self, sample: Sample, group: Group, generate: Generate, is_alone: bool) -> None:
        """Fill in a sample of the group. Raises `RunError` if the run must stop."""
        place = group.prompt.row.place
        with self.pool.new_process(is_alone) as process:
            try:
                sample.finish = await self._play(sample, group, process, generate)
            except ProcessLost as lost:
                sample.finish = Finish(lost.reason, Interruption.LOST)
            except UserCodeError as error:
                finish = fail_or_stop(error, self.pool, group)
                await _close_after_error(sample, process)
                sample.finish = finish
            except (Malformed, jinja2.TemplateError, UnicodeEncodeError) as error:
                raise RunError(f"cannot render the messages of {self.pool.name} for {place}: {error}") from None

    async def _play(self, sample: Sample, group: Group, process: EpisodeProcess, generate: Generate) -> Finish:
        row = group.prompt.row
        messages, tools = await process.call("start", fields_for_users(row.fields, row.pictures), group.env_seed)
        chat = self._open(sample, group.prompt, messages, tools)
        if len(sample.contexts[0].prompt) > self.max_prompt_tokens:
            await process.call("close", NO_REPLY)
            return Finish("prompt_length", Interruption.LIMIT)
        finish = await self._take_turns(sample, chat, process, generate)
        sample.add_reward(await process.call("close", messages_for_users(sample.dialogue.messages)))
        return finish

    def _open(self, sample: Sample, prompt: Prompt, env_messages: Messages | None, tools: Tools | None) -> Chat:
        """Give the sample its first messages: those that the environment has written, or else the row's."""
        first_messages = env_messages or prompt.content
        if not first_messages or isinstance(first_messages, str):
            raise Malformed("`start` returned no messages, although it did for the first row")
        chat = chat_of(prompt.row, first_messages, tools)
        sample.dialogue.opening = chat
        shown = chat
        if env_messages:  # of which nothing may become a special token
            shown = replace(chat, messages=self.tokenizer.as_text(first_messages))
        text = self.tokenizer.render_prompt(shown)
        if text != prompt.text:
            cut = self.tokenizer.far_exceeds(text, self.max_prompt_tokens)
            if cut:  # so much of the text is enough to have it dropped
                text = text[:cut]
            (ids,) = self.tokenizer.encode([text], [True])
            pictures = self.tokenizer.prepare_pictures(files_marked_in(text, files_in(chat.messages)))
            sample.begin_context(np.array(ids, np.int64), pictures)
        return chat

    async def _take_turns(self, sample: Sample, chat: Chat, process: EpisodeProcess, generate: Generate) -> Finish:
        (context,) = sample.contexts
        messages = sample.dialogue.messages
        room = sample.max_new_tokens
        while True:
            seed = sample.turn_seed(sample.turns)
            request = Request(context.tokens, room, seed, sample.wants_routes, pictures=context.pictures)
            completion = await generate(request)
            context.add_completion(completion)
            room -= len(completion.tokens)
            text = self.tokenizer.decode_turn(completion.tokens.tolist())
            if completion.truncated:
                messages.append({"role": "assistant", "content": text})
                return Finish("length", Interruption.LIMIT)

            turn_index = len(messages)
            is_done = await _answer_turn(sample, text, chat.tools, process, self.tokenizer)
            if is_done:
                return Finish(is_done if isinstance(is_done, str) else "stop")
            if sample.turns == self.max_turns:
                return Finish("max_turns", Interruption.LIMIT)

            calls = messages[turn_index].get("tool_calls", [])
            answers = with_ids_of(calls, order_results(calls, messages[turn_index + 1 :]))
            ids = self.tokenizer.between_turns(replace(chat, messages=answers), room - 1, self._is_closed(completion))
            if ids is None:
                return Finish("length", Interruption.LIMIT)
            context.add_observation(np.array(ids, np.int64), self.tokenizer.prepare_pictures(files_in(answers)))
            room -= len(ids)

    def _is_closed(self, completion: Completion) -> bool:
        """Whether a turn has the token that ends one. A turn that a stop text has ended does not."""
        return completion.tokens[-1] in self.tokenizer.stop_ids


async def _close_after_error(sample: Sample, process: EpisodeProcess) -> None:
    """Let the environment free what it holds, since the run goes on. Nothing that it returns or raises counts."""
    with contextlib.suppress(UserCodeError, ProcessLost):
        await process.call("close", messages_for_users(sample.dialogue.messages) or NO_REPLY)


async def _answer_turn(
    sample: Sample, text: str, tools: Tools | None, process: EpisodeProcess, tokenizer: Tokenizer
) -> bool | str:
    """Add the model's turn and the answers to it to the dialogue. Returns whether (or why) the episode is over."""
    dialogue = sample.dialogue
    try:
        message = parse_reply(text, tools)
    except Malformed as error:  # we answer a broken tool call ourselves
        dialogue.messages.append({"role": "assistant", "content": text})
        dialogue.messages.append({"role": "tool", "content": f"Error: {error}"})
        dialogue.tool_calls += 1
        dialogue.tool_errors += 1
        return False
    dialogue.messages.append(message)
    dialogue.tool_calls += len(message.get("tool_calls", []))
    answers, reward, is_done = await process.call("step", message)
    answers = [_error_if_refused(answer, tokenizer) for answer in answers]
    sample.add_reward(reward)
    dialogue.messages += answers
    dialogue.count_tool_errors(answers)
    return is_done


def _error_if_refused(answer: Message, tokenizer: Tokenizer) -> Message:
    """A tool's picture that the processor refuses, such as a very thin crop, is a failed call like any other."""
    if answer["role"] == "tool":
        try:
            tokenizer.check_pictures(files_in([answer]))
        except RefusedShape as error:
            return without_keys(answer, FILES) | {"content": f"Error: {error}"}
    return answer
