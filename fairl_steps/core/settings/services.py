"""Servers that jobs call, and the secrets that reach them through the environment."""

import os
import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import model_validator

from fairl_steps.core.errors import UserError
from fairl_steps.core.secrets import SECRET_NAME, is_secret_name, read_by_settings
from fairl_steps.core.settings.base import Settings, Untracked, key, problem, shorthand

Version = Annotated[str | None, shorthand(str, int, float)]


def looks_secret(name: str, value: str) -> bool:
    """A name such as `sort_key` or `eos_token` is taken for a secret's only with a value that could be one."""
    could_be = re.search(r"_(key|token)s?$", name, re.IGNORECASE) and re.fullmatch(r"(?=.*\d)[\w.+/=-]{16,}", value)
    return bool(value and "${" not in value and (SECRET_NAME.search(name) or could_be))


def refuse_secrets(place: str, values: dict[str, Any]) -> None:
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                refuse_secrets(place, item)
            elif isinstance(item, str) and looks_secret(name, item):
                fix = "Put it in an environment variable, and write ${NAME} here."
                raise problem(f"'{name}' looks like a secret, and settings are stored with the results. {fix}", place)


def expand(setting: Any) -> Any:
    """A text, or a list or mapping of them, with each ${NAME} filled in from the environment."""

    def value(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise UserError(f"the environment variable {match[1]} is not set. Export it before you start the run.")
        read_by_settings.add(match[1])
        return os.environ[match[1]].strip()

    if isinstance(setting, list):
        return list(map(expand, setting))
    if isinstance(setting, dict):
        return {name: expand(item) for name, item in setting.items()}
    return re.sub(r"\$\{(\w+)\}", value, setting) if isinstance(setting, str) else setting


def without_credentials(url: str) -> str:
    """What tells one server from another: a key that is rotated does not."""
    place, _, query = re.sub(r"(?<=://)[^/@]*@", "", url).partition("?")
    kept = [pair for pair in query.split("&") if pair and not is_secret_name(pair.partition("=")[0])]
    return "?".join([place.rstrip("/"), *kept])


class Service(Settings):
    """Keys of reward servers and endpoints. With `version` set, a server can move without anything being redone."""

    url: Annotated[str, Untracked] = key(..., "Its address. `${NAME}` reads an environment variable.")
    version: Version = key(None, "Change it when what the server answers changes.")
    headers: Annotated[dict[str, str], Untracked] = key({}, "HTTP headers. Write secrets as `${NAME}`.")
    extra_body: dict[str, Any] = key({}, "Further fields for each request.")
    concurrency: Annotated[int, Untracked] = key(4, "Requests at once, per process.", ge=1)
    requests_per_minute: Annotated[float | None, Untracked] = key(None, "The most to send, per process.", gt=0)
    timeout: Annotated[float, Untracked] = key(60.0, "Seconds to wait for a reply.", gt=0)
    retries: Annotated[int, Untracked] = key(7, "Further tries of a failed request.", ge=0)
    backoff: Annotated[float, Untracked] = key(1.0, "Seconds before the first retry; each next wait doubles.", ge=0)

    @property
    def address(self) -> str | None:
        """The URL, where a fingerprint has nothing else to tell this server from another."""
        return None if self.version else self.url

    @property
    def is_found_through_environment(self) -> bool:
        """Whether a variable decides which server this is, and no `version` says that it does not matter."""
        return "${" in without_credentials(self.address or "")

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        if not self.url.startswith(("http://", "https://", "${")):
            raise problem("must begin with http:// or https://.", "url")
        address = urlsplit(self.url)
        query = dict(pair.partition("=")[::2] for pair in address.query.split("&"))
        refuse_secrets("url", query | {"password": address.netloc.rpartition("@")[0]})
        refuse_secrets("headers", self.headers)
        refuse_secrets("extra_body", self.extra_body)
        return self


class Endpoint(Service):
    """An entry of `models` that has a `url`: a model behind an OpenAI-compatible chat API, such as `https://host/v1`."""

    model: str = key(..., "The model's name on that server.")
    api_key: Annotated[str | None, Untracked] = key(None, "The environment variable that holds it, as `${NAME}`.")
    timeout: Annotated[float, Untracked] = key(600.0, "Seconds to wait for a reply.", gt=0)

    @model_validator(mode="after")
    def _key_is_no_secret(self) -> Self:
        refuse_secrets("api_key", {"api_key": self.api_key})
        return self
