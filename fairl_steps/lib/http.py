"""Calls a server with retries and a rate limit. Messages name it as the config does, and so hold no secret."""

import re
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import requests

from fairl_steps.core.errors import Outage, UserError
from fairl_steps.core.progress import say
from fairl_steps.core.settings.services import Service, expand

T = TypeVar("T")
LONGEST_PAUSE = 600


class Client:
    def __init__(self, settings: Service, noun: str, fix: str) -> None:
        """`fix` is what to check when the server refuses a request."""
        self.settings, self.noun, self.fix = settings, noun, fix
        self.url, self.headers = expand(settings.url), expand(settings.headers)
        self.extra_body = expand(settings.extra_body)
        self.pacing, self.next_request = threading.Lock(), 0.0

    def post(self, body: dict[str, Any], read: Callable[[Any], T]) -> T:
        """`read` takes the reply's JSON, and raises a ValueError that says what is wrong with it, to try again."""
        settings = self.settings
        for attempt in range(settings.retries + 1):
            try:
                return read(self._ask(body))
            except requests.RequestException as error:  # Its text holds the URL with the secrets filled in.
                fault = f"did not answer ({type(error).__name__})"
            except ValueError as error:
                fault = str(error)
            if attempt < settings.retries:
                say(f"the {self.noun} {fault}; trying again", every_rank=True)
                time.sleep(settings.backoff * 2**attempt)
        raise Outage(f"the {self.noun} at {settings.url} {fault}, in each of {settings.retries + 1} tries.")

    def _wait_for_turn(self) -> None:
        with self.pacing:
            while (left := self.next_request - time.monotonic()) > 0:
                time.sleep(left)
            rate = self.settings.requests_per_minute
            self.next_request = time.monotonic() + (60 / rate if rate else 0)

    def _ask(self, body: dict[str, Any]) -> Any:
        self._wait_for_turn()
        response = requests.post(
            self.url, json=body, headers=self.headers, timeout=self.settings.timeout, allow_redirects=False
        )
        if response.status_code >= 500 or response.status_code in (408, 429):
            if (pause := response.headers.get("Retry-After", "")).isdigit():
                self.next_request = max(self.next_request, time.monotonic() + min(int(pause), LONGEST_PAUSE))
            raise ValueError(f"answered HTTP {response.status_code}")
        if response.status_code >= 300:
            # A server's own message may quote the key, but the name of its error does not.
            code = re.search(r'"(?:code|type)":\s*"([A-Za-z_]{1,40})"', response.text)
            status = f"HTTP {response.status_code}" + (f" ({code[1]})" if code else "")
            raise UserError(f"the {self.noun} at {self.settings.url} answered {status}. {self.fix}")
        try:
            return response.json()
        except ValueError:
            raise ValueError("answered with something other than JSON") from None
