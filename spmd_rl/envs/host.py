"""The process that loads an environment, and forks once for each episode, or for each set that shares a process.

So no episode can hold up the engine or another process, not even by keeping Python's lock, and any can be killed.
"""

import contextlib
import ctypes
import functools
import inspect
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import psutil

from spmd_rl.config import EnvConfig
from spmd_rl.data.chat import Malformed, Message, Messages, Tools
from spmd_rl.data.picture_files import is_decoded
from spmd_rl.data.picture_marks import read_messages
from spmd_rl.envs.agent_process import (
    EndedByLimit,
    bypass_proxy,
    may_report_a_limit,
    point_clients_at,
    point_shared_clients_at,
)
from spmd_rl.envs.environment import Environment, Fields, schemas
from spmd_rl.envs.gym import Gym
from spmd_rl.envs.libraries.loading import load_library
from spmd_rl.envs.libraries.tasks import list_rows
from spmd_rl.envs.reward import Reward, read_reward
from spmd_rl.envs.shared_process import give_episodes_own_generators, seed_own_generators, serve_episodes
from spmd_rl.errors import UsageError
from spmd_rl.system import child
from spmd_rl.system.child import attempt
from spmd_rl.system.user_code import await_if_async, hold_versions, load, to_plain_data

type UserCode = Callable[..., Any]  # an environment's class, or an agent's function

_OMP_PAUSE_HARD = 2


def serve(control: Connection) -> None:
    """The host's program. It follows the orders of a `Pool`, which knows each process by a number."""
    sources = hold_versions({})
    config = control.recv()
    failure, user_code = attempt(_load, config)
    control.send((failure, sources))
    _end_openmp_threads()
    process_ids: dict[int, int] = {}  # by number
    while True:
        match control.recv():
            case "fork", number, is_shared:
                program = functools.partial(_serve_episode, config, user_code, is_shared)
                if is_shared:
                    program = functools.partial(serve_episodes, program, config)
                with Connection(recv_handle(control)) as connection:
                    process_ids[number] = _fork(program, connection)
            case "kill", number:
                _kill(process_ids.pop(number))
            case "list tasks", split, count:
                control.send(attempt(list_rows, user_code, split, count))
                _end_openmp_threads()


def _fork(program: Callable[[Connection], None], connection: Connection) -> int:
    """Start a process that runs the program, and return its id."""
    process_id = os.fork()
    if process_id == 0:
        child.serve(program, connection)
    os.setpgid(process_id, process_id)  # so that the programs which its tools start die with it
    return process_id


def _end_openmp_threads() -> None:
    """A fork would wait forever for the threads that torch or the like has started on import. They start anew."""
    for library in {part.path for part in psutil.Process().memory_maps() if "libgomp" in part.path}:
        with contextlib.suppress(AttributeError):  # before OpenMP 5
            ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_HARD)


def _kill(process_id: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process_id, signal.SIGKILL)
    os.waitpid(process_id, 0)


def _load(config: EnvConfig) -> UserCode:
    if config.episodes_per_process > 1:
        give_episodes_own_generators()
    if config.library:
        bypass_proxy()
        library = load_library(config)
        _load_clients()
        return library
    if config.agent:
        return _load_agent(config.agent)
    if config.gym:
        return functools.partial(Gym, config)
    if config.name:
        environment = load(config.name, "class")
        if not hasattr(environment, "step"):
            raise UsageError("it has no method `step`")
    else:
        environment = type("Tools", (Environment,), {"tools": [load(spec) for spec in config.tools]})
    tools = getattr(environment, "tools", ())
    if isinstance(tools, list | tuple):
        schemas(tools)  # once here, and not in every episode
    return environment


def _load_agent(spec: str) -> UserCode:
    try:
        agent = load(spec)
        inspect.signature(agent).bind("row", "base_url", "api_key")
    except TypeError as error:
        raise UsageError(f"it must take (row, base_url, api_key): {error}") from None
    _load_clients()
    return agent


def _load_clients() -> None:
    """Half of a client's modules load with its first use: here, and not in every episode."""
    if "openai" in sys.modules:
        with contextlib.suppress(Exception):
            client = sys.modules["openai"].OpenAI(api_key="none")
            _ = client.chat.completions, client.responses
    if "anthropic" in sys.modules:
        with contextlib.suppress(Exception):
            _ = sys.modules["anthropic"].Anthropic(api_key="none").messages


def _serve_episode(config: EnvConfig, user_code: UserCode, is_shared: bool, connection: Connection) -> None:
    """Answer the rank's calls of one episode's methods."""
    episode: object
    if config.is_agent:
        episode = _AgentEpisode(user_code, is_shared, reads_variables=not config.library)
    else:
        episode = _EnvironmentEpisode(user_code, is_shared)
    while True:
        method, args = connection.recv()
        connection.send(attempt(getattr(episode, method), *args))


class _EnvironmentEpisode:
    """The user's environment, with its answers checked and made plain."""

    def __init__(self, environment: UserCode, is_shared: bool) -> None:
        self._is_shared = is_shared
        self._make_env = environment
        self._is_open = False

    def start(self, row: Fields, seed: int) -> tuple[Messages | None, Tools | None]:
        """Make the environment, and return its first messages and its tools."""
        _seed(seed, self._is_shared)
        self._env = self._make_env(row)
        self._is_open = True
        messages = None
        if hasattr(self._env, "start"):
            messages = await_if_async(self._env.start())
        if messages is not None:
            messages = _check_messages(messages, "start")
        return messages, schemas(getattr(self._env, "tools", ()))

    def step(self, message: Message) -> tuple[Messages, Reward | None, bool | str]:
        result = await_if_async(self._env.step(message))
        if not (isinstance(result, tuple) and len(result) == 3):
            raise UsageError(f"`step` must return (messages, reward, done), not {result!r:.200}")
        messages, reward, done = result
        if not (messages or done):
            raise UsageError("`step` returned no messages for the model to answer, but did not end the episode")
        observations = _check_messages(messages, "step") if messages else []
        if isinstance(done, str):
            return observations, read_reward(reward), to_plain_data(done)
        return observations, read_reward(reward), bool(done)

    def close(self, messages: Messages) -> Reward | None:
        """Close the environment, unless it was never made or has been closed before."""
        if not (self._is_open and hasattr(self._env, "close")):
            return None
        self._is_open = False
        return read_reward(await_if_async(self._env.close(messages)))


class _AgentEpisode:
    """The user's agent, with its result checked."""

    def __init__(self, agent: UserCode, is_shared: bool, reads_variables: bool) -> None:
        self._agent = agent
        self._is_shared = is_shared
        self._reads_variables = reads_variables  # a library is given the address, and its judges keep the user's own

    def play(self, row: Fields, seed: int, url: str, key: str) -> Reward | EndedByLimit | None:
        """Run the agent to its end. Programs that it starts find the address in their environment."""
        _seed(seed, self._is_shared)
        if self._reads_variables and self._is_shared:
            point_shared_clients_at(url)
        elif self._reads_variables:
            point_clients_at(url, key)
        try:
            reward = await_if_async(self._agent(row, url, key))
        except Exception as error:
            if self._is_shared and "401" in str(error):
                error.add_note("With --env.episodes-per-process, an agent must give its client the `api_key` argument")
            if not may_report_a_limit(error):
                raise
            return EndedByLimit("\n" + traceback.format_exc())
        return read_reward(reward)


def _seed(seed: int, is_shared: bool) -> None:
    if is_shared:
        seed_own_generators(seed)
        return
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed % 2**32)


def _check_messages(messages: object, method: str) -> Messages:
    """Return what a method has given as a list of messages. Text or a picture stands for a message of the user."""
    if isinstance(messages, str) or is_decoded(messages):
        messages = {"role": "user", "content": messages}
    try:
        return read_messages(messages, method, folder="", make_plain=to_plain_data)
    except Malformed as error:
        raise UsageError(str(error)) from None
