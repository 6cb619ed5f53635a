"""Episodes that an agent drives from its own process, by calls to an address that the engine's first rank serves."""

import asyncio
import contextlib
import functools
from typing import TYPE_CHECKING

from spmd_rl.data.picture_marks import fields_for_users
from spmd_rl.data.tokenizer import Tokenizer
from spmd_rl.envs.agent_process import EndedByLimit
from spmd_rl.envs.pool import Pool, ProcessLost, UserCodeError
from spmd_rl.envs.reward import Reward
from spmd_rl.errors import RunError
from spmd_rl.rollout.calls import Calls
from spmd_rl.rollout.conversations import Budget, Conversations
from spmd_rl.rollout.episode_errors import fail_or_stop
from spmd_rl.rollout.episodes import Generate
from spmd_rl.rollout.sample import Finish, Group, Interruption, Sample
from spmd_rl.system.distributed import Mesh

if TYPE_CHECKING:
    from spmd_rl.generator.chat_server import ChatServer

type _Result = Reward | EndedByLimit | UserCodeError | ProcessLost | None


class AgentPlayer:
    """Plays episodes with `--env.agent`, or with verifiers."""

    def __init__(self, pool: Pool, tokenizer: Tokenizer, budget: Budget, mesh: Mesh) -> None:
        self._pool = pool
        self._tokenizer = tokenizer
        self._budget = budget
        self._mesh = mesh

    async def play(self, sample: Sample, group: Group, generate: Generate, is_alone: bool) -> None:
        """Fill in a sample of the group. Raises `RunError` if the run must stop."""
        conversations = Conversations(sample, group.prompt.row, self._tokenizer, self._budget)
        result = await self._run_agent(group, conversations, generate, is_alone)
        if conversations.second_model is not None:  # whatever the agent has made of the refusal
            raise RunError(f"{self._pool.name} failed on {group.prompt.row.place}: {conversations.second_model}")
        if isinstance(result, ProcessLost):
            sample.finish = Finish(result.reason, Interruption.LOST)
        elif isinstance(result, UserCodeError):
            sample.finish = fail_or_stop(result, self._pool, group)
        elif not isinstance(result, EndedByLimit):
            sample.add_reward(result)
            sample.finish = conversations.finish
        elif conversations.last_limit is None:  # its exception only looked like that for a limit
            sample.finish = fail_or_stop(UserCodeError(result.traceback), self._pool, group)
        else:
            sample.finish = Finish(conversations.last_limit, Interruption.LIMIT)

    async def _run_agent(
        self, group: Group, conversations: Conversations, generate: Generate, is_alone: bool
    ) -> _Result:
        """Answer the agent's calls until its process has given its result, or is lost."""
        server = self._server
        fields = fields_for_users(group.prompt.row.fields, group.prompt.row.pictures)
        loop = asyncio.get_running_loop()
        with self._pool.new_process(is_alone) as process:
            calls = Calls(conversations, process, generate)
            with (
                contextlib.closing(calls),
                server.new_key(lambda caller: loop.call_soon_threadsafe(calls.take, caller)) as key,
            ):
                try:
                    result = await process.call("play", fields, group.env_seed, server.url, key)
                except (ProcessLost, UserCodeError) as error:
                    result = error
        await calls.complete_seen_turns()
        return result

    @functools.cached_property
    def _server(self) -> "ChatServer":
        """The server starts with the first episode, and so only on a rank that plays."""
        from spmd_rl.generator.chat_server import ChatServer  # noqa: PLC0415

        server = ChatServer()
        self._mesh.parting.callback(server.close)
        return server
