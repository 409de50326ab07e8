"""The commands that answer as long as they run: `chat` and `serve-reward`."""

import sys
from contextlib import suppress

import click
import yaml

from fairl_steps.api.experiment import Experiment
from fairl_steps.cli.options import examples, takes_experiment
from fairl_steps.core.errors import UserError, suggest
from fairl_steps.core.plan.graph import Plan
from fairl_steps.core.progress import printable
from fairl_steps.core.runtime.supervisor import run_here
from fairl_steps.core.settings.base import Settings
from fairl_steps.core.settings.document import Document
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.load import Loader
from fairl_steps.core.settings.rewards import AnyReward, named_rewards
from fairl_steps.core.specs import ModelRef
from fairl_steps.fetch.jobs import FetchSpec


class ServedReward(Settings):
    reward: AnyReward


def _finished_model(plan: Plan, name: str) -> ModelRef:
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
    return model


@click.command(epilog=examples("chat dpo my.yaml"))
@click.argument("model")
@takes_experiment
@click.option("--system", help="A system prompt.")
@click.option("--temperature", default=0.0, show_default=True, help="0 is greedy.")
@click.option("--max-new-tokens", default=256, show_default=True)
def chat(experiment: Experiment, model: str, system: str | None, temperature: float, max_new_tokens: int) -> None:
    """Talk to a stage's model, or to `base`. /reset forgets the chat so far, and Ctrl-D ends it."""
    given = {"temperature": temperature, "max_new_tokens": max_new_tokens}
    sampling = Document("the command line", given).validate(Sampling)
    with experiment.planned(pin=True) as plan:
        source, store = _finished_model(plan, model), plan.store.root
    from fairl_steps.lib.generation.dialogue import Dialogue

    dialogue, typed = Dialogue(source, store, sampling, system), sys.stdin.isatty()
    if typed:
        import readline  # noqa: F401  # Gives `input` its line editing.

        print(f"Talking to {source.name}. /reset forgets the chat so far, and Ctrl-D ends it.")
    with suppress(EOFError):
        while True:
            text = input("> " if typed else "")
            if text.strip() == "/reset":
                dialogue.turns.clear()
            elif text.strip():
                try:
                    print(printable(dialogue.answer(text)), end="\n\n" if typed else "\n", flush=True)
                except UserError as error:
                    print(f"error: {error}", file=sys.stderr)


@click.command(
    "serve-reward", epilog=examples("serve-reward math --port 5000", "serve-reward '{name: length, target: 80}'")
)
@click.argument("name")
@click.option("--host", default="127.0.0.1", help="Default: this machine only.")
@click.option("--port", default=5000, show_default=True)
def serve_reward(name: str, host: str, port: int) -> None:
    """Serve a built-in reward over HTTP, for `url` rewards."""
    from fairl_steps.lib.rewards.server import make_server

    try:
        written = yaml.load(name, Loader)
    except yaml.YAMLError:
        raise UserError(f"{name} is neither a reward's name nor valid YAML.") from None
    reward = Document("the command line", {"reward": written}).validate(ServedReward).reward
    # This server asks nobody for a key, so it must neither spend a judge's nor run what it is sent.
    if reward.kind not in (served := [kind for kind in named_rewards() if kind not in ("judge", "unit_tests")]):
        raise UserError(f"only these built-in rewards can be served: {', '.join(served)}.")
    try:
        server = make_server(reward, host, port)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}). Choose another.") from None
    print(f"serving {reward.kind} at http://{host}:{server.server_port}", flush=True)
    server.serve_forever()
