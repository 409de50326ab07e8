"""A reward that is the user's own Python function."""

import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from fairl_steps.core.errors import UserError, suggest
from fairl_steps.core.secrets import hide_secrets
from fairl_steps.core.settings.rewards import FunctionReward
from fairl_steps.core.settings.services import expand
from fairl_steps.lib.rewards.base import Completion, Scorer, checked, columns


def _raised(name: str, error: Exception) -> UserError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "<frozen" not in frame.filename]
    place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
    return UserError(f"the reward {name} raised {type(error).__name__}: {hide_secrets(str(error))}{place}.")


def _load(name: str) -> Any:
    location, _, attribute = name.rpartition(":")
    is_file = location.endswith(".py")
    sys.path.append(str(Path(location).absolute().parent) if is_file else os.getcwd())
    try:
        if is_file:
            found = importlib.util.spec_from_file_location(f"fairl_reward_{Path(location).stem}", location)
            assert found
            module = sys.modules[found.name] = importlib.util.module_from_spec(found)
            # Compiled afresh: Python's cache goes by the second, and could miss an edit.
            exec(compile(Path(location).read_bytes(), location, "exec"), vars(module))
        else:
            module = importlib.import_module(location)
    except Exception as error:
        raise _raised(name, error) from None
    if not callable(getattr(module, attribute, None)):
        functions = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        raise UserError(f"{location} has no function '{attribute}'. {suggest(attribute, functions)}")
    return getattr(module, attribute)


def user_function(settings: FunctionReward) -> Scorer:
    function = _load(settings.function)
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    by_name = {"prompts", "completions"} <= parameters.keys() or (takes_all and "completions" in parameters)

    def score(completions: list[Completion]) -> list[float]:
        texts = {"prompts": [one.prompt for one in completions], "completions": [one.text for one in completions]}
        extra = {name: values for name, values in columns(completions).items() if takes_all or name in parameters}
        if "parsed" in parameters and "parsed" not in extra:
            extra["parsed"] = [one.reply.parts | {"finished": one.reply.finished} for one in completions]
        extra |= expand(settings.kwargs)
        try:
            values = function(**texts, **extra) if by_name else function(*texts.values(), **extra)
        except Exception as error:
            raise _raised(settings.function, error) from None
        try:
            return checked(values, len(completions))
        except ValueError as error:
            raise UserError(
                f"the reward {settings.function} {hide_secrets(str(error))}. Return one finite number for each."
            ) from None

    return score
