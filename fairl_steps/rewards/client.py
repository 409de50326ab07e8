"""A reward that a server gives. Nothing but a whole, finite answer ever counts as one."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from fairl_steps.data.messages import as_turns
from fairl_steps.errors import Outage, UserError, brief
from fairl_steps.progress import say
from fairl_steps.rewards.base import Completion, checked, columns, expand
from fairl_steps.rewards.graders import reference_answer
from fairl_steps.settings.rewards import ServerReward


def request_body(protocol: str, completions: list[Completion]) -> dict[str, Any]:
    texts = [one.text for one in completions]
    if protocol == "fai-rl":
        return {"prompts": [one.prompt for one in completions], "completions": texts, "context": columns(completions)}
    prompts = ["\n".join(turn["content"] for turn in as_turns(one.prompt, "user")) for one in completions]
    answers = [reference_answer(one.row) for one in completions]
    if protocol == "openrlhf":
        return {"query": [a + b for a, b in zip(prompts, texts, strict=True)], "prompts": prompts, "labels": answers}
    return {"src": prompts, "tgt": answers, "response": texts}


class ServerClient:
    def __init__(self, settings: ServerReward) -> None:
        self.settings = settings
        self.url = expand(settings.url)
        self.headers = expand(settings.headers)

    def __call__(self, completions: list[Completion]) -> list[float]:
        size = self.settings.batch_size
        batches = [completions[start : start + size] for start in range(0, len(completions), size)]
        with ThreadPoolExecutor(self.settings.concurrency) as pool:
            return [reward for rewards in pool.map(self._score, batches) for reward in rewards]

    def _score(self, batch: list[Completion]) -> list[float]:
        settings = self.settings
        body = expand(settings.extra_body) | request_body(settings.protocol, batch)
        for attempt in range(settings.retries + 1):
            try:
                return self._ask(body, len(batch))
            # Messages name the URL as the config wrote it, and never quote the library's, which hold it filled in.
            except requests.RequestException as error:
                fault = f"did not answer ({type(error).__name__})"
            except ValueError as error:
                fault = str(error)
            if attempt < settings.retries:
                say(f"the reward server {fault}; trying again", every_rank=True)
                time.sleep(settings.backoff * 2**attempt)
        raise Outage(f"the reward server at {settings.url} {fault}, in each of {settings.retries + 1} tries.")

    def _ask(self, body: dict[str, Any], count: int) -> list[float]:
        settings = self.settings
        response = requests.post(
            self.url, json=body, headers=self.headers, timeout=settings.timeout, allow_redirects=False
        )
        if response.status_code >= 500 or response.status_code in (408, 429):
            raise ValueError(f"answered HTTP {response.status_code}")
        if response.status_code >= 300:
            fix = "Check `url`, `protocol` and `headers`."
            raise UserError(f"the reward server at {settings.url} answered HTTP {response.status_code}. {fix}")
        try:
            reply = response.json()
        except ValueError:
            raise ValueError("answered with something other than JSON") from None
        field = settings.response_field or ("score" if settings.protocol == "paddlenlp" else "rewards")
        if isinstance(reply, dict) and reply.get("error_code"):
            raise ValueError(f"reported the error {brief(reply['error_code'])}")
        if not isinstance(reply, dict) or field not in reply:
            raise ValueError(f"answered without '{field}'")
        return checked(reply[field], count)
