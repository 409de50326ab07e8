"""The base class of all settings, and the helpers that declare their keys."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from fairl_steps.core.errors import suggest


class Untracked:
    """Marks a key that stays out of fingerprints as written.

    It either cannot change the result, or it is a name or a path, which the plan replaces by what it points to.
    """


def problem(message: str, *key: str | int) -> PydanticCustomError:
    """A validation error at `key`, below the settings being validated."""
    return PydanticCustomError("fairl", "{message}", {"message": message, "key": key})


def key(default: Any, description: str, **limits: Any) -> Any:
    """Declare a key. Its default is `...` if it is required."""
    return Field(default, description=description, **limits)


def shorthand(expand: Callable[[Any], Any], *types: type) -> BeforeValidator:
    """Let a value of one of `types` stand for the longer form that `expand` makes of it."""
    return BeforeValidator(lambda value: expand(value) if isinstance(value, types) else value)


as_list = shorthand(lambda value: [value], str, dict)
Names = Annotated[list[str], as_list]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, serialize_by_alias=True, protected_namespaces=(), defer_build=True
    )

    # Other tools' names for our keys, where spelling alone would suggest the wrong one.
    synonyms: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            fields = {field.alias or name: field for name, field in cls.model_fields.items()}
            for name, value in data.items():
                if name not in fields:
                    meant = cls.synonyms.get(name)
                    hint = f"Did you mean '{meant}'?" if meant in fields else suggest(str(name), fields)
                    raise problem(f"unknown key. {hint}", name)
                if isinstance(value, bool) and fields[name].annotation in (int, float, int | None, float | None):
                    raise problem(f"found {str(value).lower()}, but this key takes a number.", name)
        return data

    def changed(self, name: str) -> bool:
        """Whether a key differs from its default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def refuse(self, names: list[str], unless: bool, reason: str) -> None:
        """Refuse keys that would have no effect, so that none is silently ignored."""
        for name in names:
            if not unless and self.changed(name):
                raise problem(f"has no effect {reason}. Remove it.", name)
