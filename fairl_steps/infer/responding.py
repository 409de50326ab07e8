"""Has a finished model, or an endpoint, answer a job's prompts."""

import math

from fairl_steps.core.errors import UserError
from fairl_steps.core.progress import say
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.tasks import Generative
from fairl_steps.core.specs import EndpointRef
from fairl_steps.infer.jobs import TaskSpec
from fairl_steps.infer.task_runtime import budget_of, load_model
from fairl_steps.infer.with_vllm import served
from fairl_steps.lib import parts
from fairl_steps.lib.data.chat import Chat, Sequence
from fairl_steps.lib.data.reply_parser import ReplyParser
from fairl_steps.lib.data.stored import INDEX, ORIGIN, task_rows
from fairl_steps.lib.data.values import Dropped, Row
from fairl_steps.lib.generation import endpoint
from fairl_steps.lib.generation.backends import Backend, BuiltIn
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.models.loading import context_length, load_chat, load_config
from fairl_steps.lib.prefix.likelihood import log_likelihoods

REPLIES_PER_PART = 512


def prompted_rows(spec: TaskSpec, settings: Generative, chat: Chat) -> tuple[list[Row], list[Request]]:
    """A job's rows and their prompts. No row is left out, since scores and responses have to cover them all."""
    rows, requests = task_rows(spec.store, spec.data, settings), []
    context = context_length(load_config(spec.weights))
    for row in rows:
        try:
            prompt = chat.prompt(row, spec.data.settings)
            if context and len(prompt) + settings.max_new_tokens > context:
                lengths = f"the prompt's {len(prompt)} tokens and max_new_tokens ({settings.max_new_tokens})"
                raise UserError(f"{lengths} are more than the {context} that the model can read. Shorten one of them.")
        except (UserError, Dropped) as error:
            raise UserError(f"data.{spec.data.name} ({row[ORIGIN]}): {error}") from None
        requests.append(Request(prompt, (spec.seed, row[INDEX]), row.get("tools")))
    return rows, requests


def generate(spec: TaskSpec, settings: Sampling, chat: Chat, requests: list[Request], samples: int) -> list[list[Row]]:
    """For each request its samples, each with `response`, `parsed`, `finish_reason` and `sample`."""
    if settings.backend == "builtin":
        backend = BuiltIn(load_model(spec), settings, chat.stops, budget_of(spec))
        return _answers(spec, settings, chat, requests, samples, backend, REPLIES_PER_PART)
    with served(spec, settings, chat.stops, max(len(request.prompt) for request in requests)) as servers:
        # Each part ends with a few long replies, during which most of the servers are idle.
        return _answers(spec, settings, chat, requests, samples, servers, 8 * REPLIES_PER_PART)


def _answers(
    spec: TaskSpec, settings: Sampling, chat: Chat, requests: list[Request], samples: int, backend: Backend, size: int
) -> list[list[Row]]:
    parse = ReplyParser(chat)

    def answer(part: list[Request]) -> list[list[Row]]:
        groups = backend.generate(part, samples)
        answers = [
            [parse(asked.prompt, reply.ids, asked.tools).to_line() | {"sample": n} for n, reply in enumerate(group)]
            for asked, group in zip(part, groups, strict=True)
        ]
        if isinstance(backend, BuiltIn) and settings.wants_confidence:
            texts = [
                [Sequence.of(r.prompt, reply.ids) for reply in group] for r, group in zip(part, groups, strict=True)
            ]
            for row, sums in enumerate(log_likelihoods(backend.model, texts, backend.budget)):
                for one, reply, total in zip(answers[row], groups[row], sums, strict=True):
                    one["confidence"] = math.exp(total / len(reply.ids))
        return answers

    return parts.in_parts(spec, requests, max(1, size // samples), "prompt", answer)


def respond(spec: TaskSpec, settings: Generative) -> list[tuple[Row, list[Row]]]:
    """Each of the job's rows, with its samples."""
    if isinstance(spec.model, EndpointRef):
        rows = task_rows(spec.store, spec.data, settings)
        answers = endpoint.ask(spec, spec.model.settings, settings, rows, settings.samples, spec.seed)
    else:
        chat = load_chat(spec.model)
        rows, requests = prompted_rows(spec, settings, chat)
        answers = generate(spec, settings, chat, requests, settings.samples)
    if cut_off := sum(one["finish_reason"] == "length" for group in answers for one in group):
        say(f"{cut_off} of {len(rows) * settings.samples} responses reached max_new_tokens ({settings.max_new_tokens})")
    return list(zip(rows, answers, strict=True))
