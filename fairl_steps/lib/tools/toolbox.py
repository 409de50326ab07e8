"""A job's tools and environments: loaded, described for the model, and lent to episodes."""

import inspect
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import dataclass, field
from socket import gaierror
from typing import Any, cast
from urllib.error import URLError

import httpx
import requests
from pydantic import PydanticUserError, TypeAdapter
from transformers.utils.chat_template_utils import (
    DocstringParsingException,
    TypeHintParsingException,
    get_json_schema,
)

from fairl_steps.core.errors import Failure, Outage, UserError
from fairl_steps.core.secrets import hide_secrets
from fairl_steps.core.settings.tool_use import ToolUse
from fairl_steps.lib.data.tool_calls import environment_of
from fairl_steps.lib.data.values import Row
from fairl_steps.lib.tools.worker import Worker
from fairl_steps.lib.user_code import load_callable, raised

Tool = Callable[..., Any]
NO_CONNECTION = (Outage, ConnectionError, requests.ConnectionError, requests.Timeout, httpx.TransportError)
# For an environment to be made, to reset and to give its reward, unless `tool_timeout` is longer.
SECONDS_TO_SET_UP = 600


def is_outage(error: BaseException) -> bool:
    """Whether a service behind a tool has failed, which says nothing of the model's call."""
    status = getattr(getattr(error, "response", error), "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int):
        return status >= 500 or status == 429
    # Clients such as aiohttp and openai raise errors of their own, from one of these.
    return isinstance(error, (*NO_CONNECTION, URLError, gaierror)) or bool(
        error.__cause__ and is_outage(error.__cause__)
    )


def failure_of(what: str, error: BaseException) -> Failure:
    if is_outage(error):
        return Outage(f"{what} could not reach its service ({type(error).__name__}: {hide_secrets(str(error))}).")
    return raised(what, error)


def describe_tool(name: str, tool: Tool) -> Row:
    """As Transformers does, which wants every argument in the docstring. For any other, the signature has to do."""
    try:
        described = get_json_schema(tool)["function"]
    except (DocstringParsingException, TypeHintParsingException):
        try:
            schema = TypeAdapter[Any](cast(Any, tool)).json_schema()
        except PydanticUserError:
            raise UserError(f"the tool {name} takes an argument that JSON cannot hold. Give it plain types.") from None
        properties = {
            argument: {key: value for key, value in own.items() if key != "title"}
            for argument, own in schema.pop("properties", {}).items()
        }
        schema.pop("additionalProperties", None)
        described = {"description": inspect.getdoc(tool) or "", "parameters": schema | {"properties": properties}}
    return {"type": "function", "function": {"name": name} | described | {"name": name}}


@dataclass
class Bench:
    """What one episode at a time works at: the tools, any environment, and the thread in which they all run."""

    name: str
    tools: dict[str, Tool]
    environment: Any = None
    worker: Worker = field(default_factory=Worker)
    # Whether a call that timed out may still be changing the environment.
    is_spoilt: bool = False


class Toolbox:
    def __init__(self, settings: ToolUse) -> None:
        self.settings = settings
        self.functions = {tool.rpartition(":")[2]: load_callable(tool, "tool") for tool in settings.tools}
        self.factories = {name: load_callable(place, "environment") for name, place in settings.environments.items()}
        self.idle: dict[str, list[Bench]] = {name: [] for name in self.factories or [""]}
        for name, benches in self.idle.items():
            benches.append(self._new_bench(name))
        # The tools' schemas, by environment.
        self.offered = {
            name: [describe_tool(*named) for named in benches[0].tools.items()] for name, benches in self.idle.items()
        }
        self.gives_rewards = all(hasattr(benches[0].environment, "get_reward") for benches in self.idle.values())

    def call_environment(self, bench: Bench, function: Callable[[], Any]) -> Any:
        """For calls that are not the model's, and so must not fail."""
        what, seconds = f"the environment {self.settings.environments[bench.name]}", self.settings.tool_timeout
        future = bench.worker.submit(function)
        if not wait([future], limit := max(seconds, SECONDS_TO_SET_UP)).done:
            raise Outage(f"{what} did not answer within {limit:g} seconds.")
        if error := future.exception():
            raise failure_of(what, error)
        return future.result()

    def _new_bench(self, name: str) -> Bench:
        bench = Bench(name, dict(self.functions))
        if self.factories:
            bench.environment = environment = self.call_environment(bench, self.factories[name])
            methods = dict(inspect.getmembers(type(environment), inspect.isfunction))
            if "reset" not in methods:
                raise UserError(f"the environment {self.settings.environments[name]} needs a method `reset`.")
            for method in sorted(methods.keys() - {"reset", "get_reward"}):
                if method in self.functions:
                    raise UserError(f"'{method}' is both a tool and a method of the environment. Rename one.")
                if not method.startswith("_"):
                    bench.tools[method] = getattr(environment, method)
        return bench

    def take(self, row: Row) -> Bench:
        name = environment_of(row, self.offered)
        try:
            return self.idle[name].pop()
        except IndexError:
            return self._new_bench(name)

    def give_back(self, bench: Bench) -> None:
        if bench.is_spoilt:
            bench.worker.close()
        else:
            self.idle[bench.name].append(bench)
