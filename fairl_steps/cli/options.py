"""What the commands share: finding the config and its plan, and printing users' text."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from fairl_steps.core.errors import Failure
from fairl_steps.core.plan.build import build_plan
from fairl_steps.core.plan.graph import Plan
from fairl_steps.core.settings.config import Config
from fairl_steps.core.settings.document import Document
from fairl_steps.core.settings.load import DEFAULT_CONFIG, load_config


@contextmanager
def as_command() -> Iterator[None]:
    """Ends the process with a message, and no traceback, on a user's mistake."""
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_PROGRESS_BARS"):
        os.environ.setdefault(name, "1")
    try:
        yield
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os._exit(0)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def settings_of(arguments: Namespace) -> tuple[Config, Document]:
    return load_config([arguments.config or arguments.configfile or DEFAULT_CONFIG], None, arguments.set)


def plan_of(arguments: Namespace) -> Plan:
    return build_plan(*settings_of(arguments))


def places_of(arguments: Namespace) -> Plan:
    """A plan without jobs. It says where things are, and needs no data or model to exist."""
    return Plan(settings_of(arguments)[0])


def printable(text: str) -> str:
    """With control characters shown, so that the terminal does not obey them."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
