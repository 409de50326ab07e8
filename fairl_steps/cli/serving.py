"""The commands that answer as long as they run: `chat`, `serve` and `serve-reward`."""

import os
import sys
from contextlib import suppress

import click
import yaml

from fairl_steps.api.experiment import Experiment
from fairl_steps.api.trying import model_to_try
from fairl_steps.cli.options import examples, takes_experiment
from fairl_steps.core.errors import UserError
from fairl_steps.core.progress import printable, warn
from fairl_steps.core.runtime.packages import lacking, llama_cpp_file
from fairl_steps.core.settings.base import Settings
from fairl_steps.core.settings.document import Document
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.load import Loader
from fairl_steps.core.settings.rewards import AnyReward, named_rewards


class ServedReward(Settings):
    reward: AnyReward


@click.command(epilog=examples("chat dpo my.yaml"))
@click.argument("model")
@takes_experiment
@click.option("--system", help="A system prompt.")
@click.option("--temperature", default=0.0, show_default=True, help="0 is greedy.")
@click.option("--max-new-tokens", default=256, show_default=True)
def chat(experiment: Experiment, model: str, system: str | None, temperature: float, max_new_tokens: int) -> None:
    """Talk to a model, or a running stage's last checkpoint. /reset forgets the chat so far, and Ctrl-D ends it."""
    given = {"temperature": temperature, "max_new_tokens": max_new_tokens}
    sampling = Document("the command line", given).validate(Sampling)
    with experiment.planned(pin=True) as plan:
        source = (tried := model_to_try(plan, model)).source
    if source.released_as == "gguf":
        raise UserError(f"{model} is GGUF, which runs in llama-server. Try it with `fairl serve {model}`.")
    from fairl_steps.lib.generation.dialogue import Dialogue
    from fairl_steps.lib.models.loading import load_chat

    dialogue, typed = Dialogue(model, tried.load(), load_chat(source), sampling, system), sys.stdin.isatty()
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
                    finished = dialogue.answer(text, lambda piece: print(printable(piece), end="", flush=True))
                    print(end="\n\n" if typed else "\n", flush=True)
                    if not finished:
                        warn("the reply was cut off at --max-new-tokens.")
                except UserError as error:
                    print(f"error: {error}", file=sys.stderr)


@click.command(epilog=examples("serve dpo my.yaml --port 8000"))
@click.argument("model")
@takes_experiment
@click.option("--host", default="127.0.0.1", help="Default: this machine only.")
@click.option("--port", default=8000, show_default=True)
@click.option("--api-key", envvar="FAIRL_API_KEY", help="What clients have to send. Better set as FAIRL_API_KEY.")
def serve(experiment: Experiment, model: str, host: str, port: int, api_key: str | None) -> None:
    """Try a model, or a running stage's latest checkpoint, through an OpenAI-compatible port."""
    with experiment.planned(pin=True) as plan:
        source, llama_cpp = (tried := model_to_try(plan, model)).source, plan.config.llama_cpp
    if not api_key and host not in ("127.0.0.1", "localhost", "::1"):
        warn(f"whoever can reach {host} can use the model. Set FAIRL_API_KEY.")
    print(f"serving {model} at http://{host}:{port}/v1", flush=True)
    if source.released_as == "gguf":
        words = [
            llama_cpp_file(llama_cpp, "llama-server"),
            "--model",
            str(tried.store / str(source.stage) / "model/model.gguf"),
        ]
        words += ["--jinja", "--alias", model, "--host", host, "--port", str(port)]
        os.execve(words[0], words, os.environ | ({"LLAMA_API_KEY": api_key} if api_key else {}))
    if missing := lacking("`fairl serve`", "fastapi"):
        raise UserError(missing)
    from fairl_steps.lib.generation import openai_server
    from fairl_steps.lib.models.loading import load_chat

    openai_server.serve(tried.load, source, load_chat(source), host, port, api_key)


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
