"""What each method trains on: a row's token sequences, cut to `max_length`, with every loss counted."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fairl_steps.core.errors import UserError
from fairl_steps.core.settings.sources import Data
from fairl_steps.lib.data.chat import Chat, Sequence
from fairl_steps.lib.data.messages import says_nothing
from fairl_steps.lib.data.stored import ORIGIN, RAW, own_columns
from fairl_steps.lib.data.values import Dropped, Row

TOO_LONG = "longer than max_length"


@dataclass
class Example:
    """The unit that `batch_size` counts: sequences that stay together in a forward pass."""

    sequences: list[Sequence]
    extra: dict[str, Any] = field(default_factory=dict)

    @property
    def trained_tokens(self) -> int:
        return sum(sum(sequence.trained[1:]) for sequence in self.sequences)

    def to_record(self) -> dict[str, Any]:
        ids, trained = [s.ids for s in self.sequences], [s.trained for s in self.sequences]
        return {"ids": ids, "trained": trained, "extra": json.dumps(self.extra)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Example":
        return cls(list(map(Sequence, record["ids"], record["trained"])), json.loads(record["extra"]))


@dataclass(frozen=True)
class Encoding:
    """The settings that decide a stage's tokens."""

    max_length: int
    overlong: str = "drop"


# Each method's trainer names one.
Encoder = Callable[[Row, Data, Chat, Encoding], list[Example]]


def lacks(row: Row, what: str) -> UserError:
    have = ", ".join(name for name, value in own_columns(row).items() if value is not None)
    return UserError(f"this stage needs {what}, but the row has only {have}. Map them with `columns`.")


def fitted(sequences: list[Sequence], chat: Chat, encoding: Encoding) -> list[Sequence]:
    """Sequences within the limit. A reply that is cut gets no end token, or the model would learn to stop early."""
    limit = encoding.max_length
    if all(len(sequence.ids) <= limit for sequence in sequences):
        return sequences
    if encoding.overlong == "drop":
        raise Dropped(TOO_LONG)
    cut = [Sequence(s.ids[:limit], s.trained[:limit]) for s in sequences if any(s.trained[1:limit])]
    if not cut:
        raise Dropped("the prompt leaves no room for a reply within max_length")
    chat.notes["cut at max_length"] += 1
    return cut


def demonstration(row: Row, data: Data, chat: Chat, encoding: Encoding) -> list[Example]:
    label = (
        ""
        if data.completion or data.text or data.columns.get("completion") == "label"
        else str(row.get("label")).lower()
    )
    if label in ("false", "bad"):
        raise Dropped("labelled as a bad reply")
    if label == "0" and not row.get("text"):
        chat.notes["trained on although their label is 0; a label of false would drop them"] += 1
    if row.get("text"):
        ids = [*chat.encode_plain(row["text"]), chat.tokenizer.eos_token_id]
        # Windows overlap by one token, since a window's first token is not predicted.
        windows = [
            ids[start : start + encoding.max_length] for start in range(0, len(ids) - 1, encoding.max_length - 1)
        ]
        return [Example([Sequence.of(window[:1], window[1:])]) for window in windows]
    reply = None
    if not row.get("messages"):
        role = next((role for role in ("completion", "chosen", "answer") if row.get(role) is not None), None)
        if role is None and "answer" in row:
            raise Dropped("empty answer")
        if role is None or (role == "answer" and not isinstance(row[role], str)):
            raise lacks(row, "`prompt` and `completion`, or `messages`, or `text`")
        if says_nothing(reply := row[role]):
            raise Dropped(f"empty {role}")
        if role != "completion":
            chat.notes[f"trained on `{role}`, for want of a completion"] += 1
    return [Example(fitted(chat.sequences(row, data, reply), chat, encoding))]


def _sides(row: Row) -> list[Any]:
    if not row.get("chosen"):
        raise lacks(row, "`chosen` and `rejected`")
    return [row["chosen"], row["rejected"]]


def preference(row: Row, data: Data, chat: Chat, encoding: Encoding) -> list[Example]:
    sides = [chat.sequences(row, data, reply) for reply in _sides(row)]
    if any(len(side) > 1 for side in sides):
        raise Dropped("a reply has several turns, and the template rewrites the earlier ones")
    pair = fitted([side[0] for side in sides], chat, encoding)
    if len(pair) < 2 or pair[0].ids == pair[1].ids:
        raise Dropped("the sides do not differ within max_length")
    return [Example(pair)]


def comparison(row: Row, data: Data, chat: Chat, encoding: Encoding) -> list[Example]:
    chosen, rejected = (chat.scored(row, data, reply) for reply in _sides(row))
    if chosen == rejected:
        raise Dropped("the sides have the same tokens")
    return [Example(fitted([Sequence.of(ids[:-1], ids[-1:]) for ids in (chosen, rejected)], chat, encoding))]


def prompt(row: Row, data: Data, chat: Chat, encoding: Encoding) -> list[Example]:
    if not (row.get("prompt") or row.get("messages")):
        raise lacks(row, "a `prompt` or `messages`")
    ids = chat.prompt(row, data)
    if len(ids) > encoding.max_length:
        raise Dropped("the prompt and max_new_tokens are longer than max_length")
    extra = {"row": own_columns(row), "origin": row[ORIGIN], "chat": data.chat and not row.get(RAW)}
    return [Example([Sequence.of(ids, [])], extra)]
