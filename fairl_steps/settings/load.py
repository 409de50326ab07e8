"""Reads YAML into settings, and words each mistake with its file, line, key and fix."""

import codecs
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from fairl_steps.errors import UserError, brief, suggest
from fairl_steps.settings.base import Settings
from fairl_steps.settings.config import Config
from fairl_steps.settings.resources import Site

DEFAULT_CONFIG = Path("config/config.yaml")
S = TypeVar("S", bound=Settings)
Key = tuple[str | int, ...]


class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads plain values as JSON would: `3e-4` is a number, while `no`, `010` and `1:30:00` stay as written."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for tag, pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}.items():
    Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"^(?:{pattern})$"), None)


@dataclass
class Document:
    """Settings as they were written, and where each key stands."""

    source: str
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)

    def update(self, other: "Document") -> None:
        self.values = _merged(self.values, other.values)
        self.places |= other.places

    def locate(self, *key: str | int) -> str:
        """Name a key for a message: `run.yaml, line 7: stages.dpo.beta`."""
        place = next((self.places[key[:n]] for n in range(len(key), 0, -1) if key[:n] in self.places), self.source)
        return f"{place}: {'.'.join(map(str, key))}" if key else place

    def validate(self, model: type[S]) -> S:
        try:
            return model.model_validate(self.values)
        except ValidationError as error:
            raise UserError("\n".join(dict.fromkeys(map(self._explain, error.errors())))) from None

    def _explain(self, error: ErrorDetails) -> str:
        context, kind = error.get("ctx", {}), error["type"]
        key = self._written(error["loc"][:-1] if kind == "missing" else error["loc"])
        found = "a hidden value" if "headers" in key else brief(error["input"])
        if kind == "fairl":
            key, message = key + tuple(context["key"]), context["message"]
        elif kind == "missing":
            message = f"the key `{error['loc'][-1]}` is required."
        elif kind == "union_tag_not_found":
            message = f"the key `{context['discriminator'].strip(chr(39))}` is required."
        elif kind == "union_tag_invalid":
            key += (context["discriminator"].strip("'"),)
            message = f"found '{context['tag']}'. {suggest(context['tag'], _quoted(context['expected_tags']))}"
        elif kind == "literal_error":
            message = f"found {found}. {suggest(str(error['input']), _quoted(context['expected']))}"
        elif kind == "string_type" and error["input"] is not None:
            message = f"found {found}, but this key takes text. If that is what you meant, put it in quotes."
        elif kind in ("model_type", "dict_type", "model_attributes_type"):
            message = f"found {found}, but this takes a mapping of keys to values."
        else:
            message = f"found {found}. {error['msg'].replace('Input should', 'It should')}."
        return f"{self.locate(*key)}: {message}"

    def _written(self, location: Key) -> Key:
        """Pydantic's location, without the steps that it adds for unions and shorthands."""
        key: Key = ()
        value: Any = self.values
        for position, part in enumerate(location):
            if position and isinstance(location[position - 1], int) and part in ("model", "function", "url"):
                continue
            if (isinstance(value, dict) and part in value) or (isinstance(value, list) and isinstance(part, int)):
                key, value = (*key, part), value[part]  # type: ignore[index]
        return key


def _quoted(text: str) -> list[str]:
    return re.findall("'([^']*)'", text)


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for name, value in over.items():
        both = isinstance(value, Mapping) and isinstance(base.get(name), Mapping)
        merged[name] = _merged(base[name], value) if both else value
    return merged


def _record_places(node: yaml.Node, path: Path, key: Key, places: dict[Key, str]) -> None:
    if len(key) > 32:
        raise UserError(f"{path}, line {node.start_mark.line + 1}: nested more than 32 deep, or contains itself.")
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            place = f"{path}, line {name.start_mark.line + 1}"
            inner = (*key, str(name.value))
            if inner in places and name.value != "<<":
                raise UserError(f"{place}: '{name.value}' is already set at {places[inner]}. Keep one of the two.")
            places[inner] = place
            if name.value != "<<":
                name.tag = "tag:yaml.org,2002:str"
            _record_places(value, path, inner, places)
    elif isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            places[*key, index] = f"{path}, line {item.start_mark.line + 1}"
            _record_places(item, path, (*key, index), places)


def read_document(path: Path) -> Document:
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    document, loader = Document(str(path)), Loader(text)
    try:
        if (node := loader.get_single_node()) is not None:
            _record_places(node, path, (), document.places)
            document.values = loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "Indent with spaces, and put text that holds ':', '#' or '{' in quotes."
        raise UserError(f"{path}, line {line}: this is not valid YAML: {error.problem}. {fix}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not YAML text: {str(error).splitlines()[0]}.") from None
    if not isinstance(document.values, dict):
        raise UserError(f"{path} should hold keys with values, but holds {brief(document.values)}.")
    return document


def _with_parents(path: Path, children: tuple[Path, ...] = ()) -> Document:
    """A config file, laid over the files that it `extends`."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Remove one `extends` from the loop.")
    own, document = read_document(path), Document(str(path))
    parents = own.values.pop("extends", [])
    for parent in parents if isinstance(parents, list) else [parents]:
        if not (isinstance(parent, str) and (path.parent / parent).is_file()):
            raise UserError(f"{own.locate('extends')}: there is no file {brief(parent)} in {path.parent}.")
        document.update(_with_parents(path.parent / parent, (*children, path.resolve())))
    document.values.pop("name", None)
    document.update(own)
    return document


def load_config(paths: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> tuple[Config, Document]:
    """Read config files, each over those before it, and `overrides` over them all."""
    document = Document(str(paths[-1]), {"name": paths[-1].stem})
    for path in paths:
        document.update(_with_parents(path))
    overrides = overrides or {}
    document.update(Document("", dict(overrides), {(name,): "the command line" for name in overrides}))
    return document.validate(Config), document


def load_site(path: Path | None) -> Site:
    return read_document(path).validate(Site) if path and path.exists() else Site()
