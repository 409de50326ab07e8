"""The commands that answer as long as they run: `chat` and `serve-reward`."""

import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import yaml
from pydantic import create_model

from fairl_steps.cli.options import plan_of, printable
from fairl_steps.core.errors import UserError, suggest
from fairl_steps.core.runtime.supervisor import run_here
from fairl_steps.core.settings.base import Settings
from fairl_steps.core.settings.document import Document
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.load import Loader
from fairl_steps.core.settings.rewards import BUILT_IN, AnyReward
from fairl_steps.core.specs import FetchSpec, ModelRef


def _finished_model(arguments: Namespace) -> tuple[ModelRef, Path]:
    plan, name = plan_of(arguments), arguments.stage
    local = {name: model for name, model in plan.models.items() if isinstance(model, ModelRef)}
    if name not in local:
        raise UserError(f"no single model is called '{name}'. {suggest(name, local)}")
    model = local[name]
    if any(stage.makes != "language" for stage in plan.config.stages_of(name)):
        raise UserError(f"{name} is a reward model, and cannot answer prompts.")
    if model.stage and (plan.store.manifest(model.stage) or {}).get("step") != "train":
        raise UserError(f"{name} has not been trained with these settings yet. `fairl status` says why.")
    for job in plan.jobs.values():
        if isinstance(job.spec, FetchSpec) and job.spec.model.folder == model.root.folder:
            run_here(job.spec)
    return model, plan.store.root


def chat(arguments: Namespace) -> None:
    """Talk to a stage's model, or to `base`. /reset forgets the chat so far, and Ctrl-D ends it."""
    given = {"temperature": arguments.temperature, "max_new_tokens": arguments.max_new_tokens}
    sampling, (source, store) = Document("the command line", given).validate(Sampling), _finished_model(arguments)
    from fairl_steps.lib.generation.dialogue import Dialogue

    dialogue, typed = Dialogue(source, store, sampling, arguments.system), sys.stdin.isatty()
    if typed:
        import readline  # noqa: F401  # Gives `input` its line editing.

        print(f"Talking to {source.name}. /reset forgets the chat so far, and Ctrl-D ends it.")
    with suppress(EOFError):
        while True:
            text = input("> " * typed)
            if text.strip() == "/reset":
                dialogue.turns.clear()
            elif text.strip():
                try:
                    print(printable(dialogue.answer(text)), end="\n\n" if typed else "\n", flush=True)
                except UserError as error:
                    print(f"error: {error}", file=sys.stderr)


def serve_reward(arguments: Namespace) -> None:
    """Serve a built-in reward over HTTP, for `url` rewards."""
    from fairl_steps.lib.rewards.server import make_server

    try:
        written = yaml.load(arguments.reward, Loader)
    except yaml.YAMLError:
        raise UserError(f"{arguments.reward} is neither a reward's name nor valid YAML.") from None
    holder = create_model("Holder", __base__=Settings, reward=(AnyReward, ...))
    reward = Document("the command line", {"reward": written}).validate(holder).reward  # type: ignore[attr-defined]
    if reward.kind not in BUILT_IN:
        raise UserError(f"only built-in rewards can be served: {', '.join(BUILT_IN)}.")
    try:
        server = make_server(reward, arguments.host, arguments.port)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {arguments.host}:{arguments.port} ({error}). Choose another.") from None
    print(f"serving {reward.kind} at http://{arguments.host}:{server.server_port}", flush=True)
    server.serve_forever()
