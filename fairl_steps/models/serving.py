"""A finished model at work: what inference and evaluation share, from loading to sharding and resuming."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fairl_steps.data.chat import Chat
from fairl_steps.data.stored import INDEX, ORIGIN, task_rows
from fairl_steps.data.values import Dropped, Row
from fairl_steps.errors import UserError
from fairl_steps.files import hash_value, read_json, read_json_or, write_json
from fairl_steps.jobs.layout import Layout
from fairl_steps.models import hardware, vllm
from fairl_steps.models.adapters import load_trained, warn_of_rounding
from fairl_steps.models.forward import obstacle, share_prefixes
from fairl_steps.models.generation import Backend, BuiltIn
from fairl_steps.models.loading import context_length, load_chat, load_config, plain_folder, stop_tokens
from fairl_steps.models.sampling import Request
from fairl_steps.progress import Progress, say
from fairl_steps.settings.specs import TaskSpec
from fairl_steps.settings.tasks import Generative

REPLIES_PER_PART = 512


def dtype_of(spec: TaskSpec) -> torch.dtype:
    return hardware.weight_dtype(spec.model.root.dtype, hardware.precision())


def begin() -> None:
    hardware.claim_device(Layout.current())
    if hardware.world_size() > 1:
        # The ranks meet only at the end, and one may be hours behind another.
        dist.init_process_group("gloo", timeout=timedelta(days=7))


def details(spec: TaskSpec) -> dict[str, Any]:
    return {"hardware": hardware.describe(Layout.current()), "precision": str(dtype_of(spec)).removeprefix("torch.")}


def load_model(spec: TaskSpec) -> Any:
    """With one process and several GPUs, the layers are spread over them."""
    spread = hardware.world_size() == 1 and torch.cuda.device_count() > 1
    model = load_trained(
        spec.model,
        spec.store,
        dtype_of(spec),
        attention=spec.settings.attention,
        device_map="auto" if spread else {"": hardware.device()},
    )
    share_prefixes(model, obstacle(model.config, spec.settings.share_prefixes))
    return model.eval()


def in_parts(
    spec: TaskSpec, items: list[Any], size: int, unit: str, compute: Callable[[list[Any]], list[Any]]
) -> list[Any]:
    """`compute` over all items, on every rank. Ranks share the parts, and parts outlive a job that is killed.

    The parts are the same for any number of ranks, so that sharding does not even change the rounding.
    """
    parts = [items[start : start + size] for start in range(0, len(items), size)]
    files = [spec.work / "parts" / f"{hash_value([size, number])[:16]}.json" for number in range(len(parts))]
    mine = list(range(hardware.rank(), len(parts), hardware.world_size()))
    missing = [number for number in mine if read_json_or(files[number], None) is None]
    total, done = (sum(len(parts[n]) for n in numbers) for numbers in (mine, set(mine) - set(missing)))
    if done:
        say(f"resuming after {done} {unit}s")
    progress = Progress(unit, total, done)
    for number in missing:
        write_json(files[number], compute(parts[number]))
        write_json(spec.progress_file, [hardware.rank(), number])
        progress.update(done := done + len(parts[number]))
    hardware.barrier()
    return [result for file in files for result in read_json(file)]


def prompted_rows(spec: TaskSpec, settings: Generative, chat: Chat) -> tuple[list[Row], list[Request]]:
    """A job's rows and their prompts. No row is left out, since scores and responses have to cover them all."""
    rows, requests = task_rows(spec.store, spec.data, settings), []
    context = context_length(load_config(spec.model))
    for row in rows:
        try:
            prompt = chat.prompt(row, spec.data.settings)
            if context and len(prompt) + settings.max_new_tokens > context:
                lengths = f"the prompt's {len(prompt)} tokens and max_new_tokens ({settings.max_new_tokens})"
                raise UserError(f"{lengths} are more than the {context} that the model can read. Shorten one of them.")
        except (UserError, Dropped) as error:
            raise UserError(f"data.{spec.data.name} ({row[ORIGIN]}): {error}") from None
        requests.append(Request(prompt, (spec.seed, row[INDEX])))
    return rows, requests


def _backend(spec: TaskSpec, settings: Generative, stops: list[int], longest: int) -> Backend:
    if settings.backend == "builtin":
        return BuiltIn(load_model(spec), settings, stops, hardware.token_budget(settings.micro_batch_tokens))
    engine = {"dtype": details(spec)["precision"], "trust_remote_code": spec.model.root.trust_remote_code}
    # Left to itself, vLLM wants memory for the model's whole context.
    engine["max_model_len"] = longest + settings.max_new_tokens
    warn_of_rounding(spec.model, spec.store, dtype_of(spec))
    gpus = max(1, Layout.current().gpus)
    return vllm.Offline(plain_folder(spec.model, spec.store), settings, stops, tensor_parallel_size=gpus, **engine)


def respond(spec: TaskSpec, settings: Generative) -> list[tuple[Row, list[Row]]]:
    """Each row with its samples, such as {"response": "Hi.", "sample": 0, "finish_reason": "stop"}."""
    chat = load_chat(spec.model)
    rows, requests = prompted_rows(spec, settings, chat)
    stops = stop_tokens(spec.model, chat)
    backend = _backend(spec, settings, stops, max(len(request.prompt) for request in requests))

    def sample(number: int, ids: list[int]) -> Row:
        ended = ids[-1] in stops
        text = chat.decode(ids[:-1] if ended else ids)
        return {"response": text, "sample": number, "finish_reason": "stop" if ended else "length"}

    def answer(part: list[Request]) -> list[list[Row]]:
        groups = backend.generate(part, settings.samples)
        return [[sample(number, reply.ids) for number, reply in enumerate(group)] for group in groups]

    answers = in_parts(spec, requests, max(1, REPLIES_PER_PART // settings.samples), "prompt", answer)
    if cut_off := sum(one["finish_reason"] == "length" for group in answers for one in group):
        say(f"{cut_off} of {len(rows) * settings.samples} responses reached max_new_tokens ({settings.max_new_tokens})")
    return list(zip(rows, answers, strict=True))
