"""Rows with images, video, sound or other binary data. fairl trains on text, and never loses those in silence."""

import re
from collections import Counter

from fairl_steps.core.errors import UserError
from fairl_steps.lib.data.values import Row, holds_binary

MEDIA = ("image", "images", "video", "videos", "audio", "audios")
PLACEHOLDER = re.compile("<(image|video|audio)>")


def without_binary(row: Row, roles: Row, user_chose_columns: bool, notes: Counter[str]) -> Row:
    """A converted row without its binary columns. Raises `UserError` if its text is about media that it would lose."""
    kept = {}
    for name, value in row.items():
        is_binary = holds_binary(value)
        if name.lower() in MEDIA and value:
            is_attached = is_binary or isinstance(value, list)
            if PLACEHOLDER.search(repr(roles)) or (is_attached and not user_chose_columns):
                fix = "Remove such rows or, if the text stands by itself, name the text's columns under `columns`."
                raise UserError(f"this row has '{name}', but fairl trains on text only. {fix}")
            notes[f"rows whose '{name}' the model is not shown"] += 1
        elif is_binary:
            notes[f"rows whose '{name}' is binary data, which is left out"] += 1
        kept[name] = None if is_binary else value
    return kept
