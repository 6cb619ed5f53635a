"""An OpenEnv environment, through its own client: on a server that runs already, or one that an episode starts."""

import importlib
import itertools
import json
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import requests
import uvicorn
from openenv import GenericEnvClient
from openenv.core.client_types import StepResult
from starlette.types import ASGIApp

from spmd_rl.config import EnvConfig
from spmd_rl.data.chat import Message, Messages, thought_and_reply
from spmd_rl.envs.environment import Fields, Step
from spmd_rl.envs.libraries.tasks import Task, holds_out
from spmd_rl.errors import UsageError

_SCHEMAS_OF_TOOLS = ("Action", "CallToolAction", "ListToolsAction")  # the titles under which it takes MCP's calls
_INVALID_ACTION = "(code: VALIDATION_ERROR)"  # how the client's error ends


class OpenEnv:
    """A task is the keywords of a `reset`, with a seed."""

    is_endless = True

    def __init__(self, config: EnvConfig) -> None:
        self._config = config
        self._url = config.library_environment.rstrip("/")
        self._app = None
        if not config.library_is_remote:
            self._app = _import_app(config.library_environment)

    def tasks(self) -> Iterator[Task]:
        if "seed" in self._config.keywords():
            raise UsageError("--env.kwargs has `seed`, but each task is a seed; give rows of your own with `reset`")
        for seed in itertools.count():
            yield Task({"reset": {"seed": seed}}, holds_out(str(seed)))

    def __call__(self, row: Fields) -> "_Session":
        if not isinstance(row.get("reset"), dict):
            raise UsageError(f"a row needs `reset`, with the keywords for that call; the fields are: {', '.join(row)}")
        url = self._url if self._app is None else _serve(self._app)
        return _Session(url, self._config.keywords() | row["reset"], self._config.timeout)


class _Session:
    """One episode. The model acts by tool calls, by plain text if an action is one text, and else by JSON."""

    def __init__(self, url: str, reset: Fields, timeout: float) -> None:
        self._reset = reset
        with requests.Session() as http:
            http.trust_env = not url.startswith("http://127.0.0.1:")  # no proxy reaches that
            answer = http.get(f"{url}/schema", timeout=timeout)
        answer.raise_for_status()
        self._schema = answer.json()["action"]
        self._text_field = _find_text_field(self._schema)
        self._client = GenericEnvClient(url, connect_timeout_s=timeout, message_timeout_s=2 * timeout).sync()
        self._takes_calls = self._schema.get("title") in _SCHEMAS_OF_TOOLS
        self.tools: list[Fields] = []

    def start(self) -> str:
        self._client.connect()
        opening = _describe(self._client.reset(**self._reset))
        if self._takes_calls:
            for tool in self._client.step({"type": "list_tools"}).observation["tools"]:
                self.tools.append(
                    {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
                )
        elif self._text_field is None:
            opening += f"\n\nAnswer with one action, as JSON of this schema:\n{json.dumps(self._schema)}"
        return opening

    def step(self, message: Message) -> Step:
        if self._takes_calls:
            return self._call_tools(message.get("tool_calls", []))
        text = thought_and_reply(message)[1].strip()
        action = _read_object(text) if self._text_field is None else {self._text_field: text}
        if action is None:
            return [{"role": "user", "content": "Error: an action must be a JSON object"}], None, False
        try:
            result = self._client.step(action)
        except RuntimeError as error:
            if not str(error).endswith(_INVALID_ACTION):
                raise
            return [{"role": "user", "content": "Error: the action does not fit the schema"}], None, False
        return [{"role": "user", "content": _describe(result)}], result.reward, result.done

    def close(self, messages: Messages) -> None:
        self._client.close()

    def _call_tools(self, calls: list[Fields]) -> Step:
        """The episode ends with a turn that calls none. Its reward is 0 then, unless the server has given another."""
        answers = []
        reward = 0.0
        for call in calls:
            name = call["function"]["name"]
            result = self._client.step(
                {"type": "call_tool", "tool_name": name, "arguments": call["function"]["arguments"]}
            )
            answers.append({"role": "tool", "name": name, "content": _describe_tool_result(result.observation)})
            reward += result.reward or 0.0
            if result.done:
                return answers, reward, True
        return answers, reward, not calls


def _import_app(name: str) -> ASGIApp:
    """The server of an environment's folder, or of its installed package."""
    folder = Path(name).expanduser().resolve()
    package = name.replace("-", "_")
    if folder.is_dir():
        sys.path += [str(folder.parent), str(folder)]  # its modules import each other from either
        package = folder.name
    module = f"{package}.server.app"
    try:
        return importlib.import_module(module).app
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # one of its own imports is missing
        raise UsageError(
            f"{name} is not a URL, and not a folder or an installed package that has server/app.py"
        ) from None


def _serve(app: ASGIApp) -> str:
    """Serve the app on the loopback interface for as long as this process lives, and return its URL."""
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, loop="asyncio", log_level="error", ws_ping_interval=None))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def _find_text_field(schema: Fields) -> str | None:
    """The action's one required field, if that is free text."""
    required = schema.get("required", [])
    if len(required) != 1:
        return None
    field = schema["properties"][required[0]]
    is_free_text = field.get("type") == "string" and "enum" not in field
    return required[0] if is_free_text else None


def _read_object(text: str) -> Fields | None:
    """The JSON object from a reply's first brace on, or None if there is none."""
    try:
        action, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return None
    return action


def _describe(result: StepResult) -> str:
    """An observation as JSON. Its `metadata` is for the trainer, and may give the answer away."""
    shown = {name: value for name, value in result.observation.items() if name != "metadata"}
    return json.dumps(shown, ensure_ascii=False)


def _describe_tool_result(observation: Fields) -> str | list[Fields]:
    if observation.get("error"):
        return f"Error: {observation['error']['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):  # MCP's form
        if any(part.get("type") == "image" for part in result["content"]):
            parts = [part for part in result["content"] if "text" in part or part.get("type") == "image"]
            return [{"type": "text", "text": part["text"]} if "text" in part else part for part in parts]
        return "\n".join(part["text"] for part in result["content"] if "text" in part)
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
