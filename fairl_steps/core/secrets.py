"""Keeps secrets out of messages that quote other people's code."""

import os
import re

SECRET_NAME = re.compile(
    r"auth(?!or\b)|secret|passw|cookie|signature|credential|(api|access|hf).?(key|token)|(^|-)(key|token|sig)$",
    re.IGNORECASE,
)
# Shorter values, such as `1` or `true`, would be hidden wherever they stand.
SHORTEST = 6
# What follows each of these is a secret.
INTRODUCED = re.compile(
    r"(\bBearer |[?&](?:\w*key|\w*token|sig\w*|secret|password)=|\b(?:sk-|hf_)(?=[\w-]{16}))[\w.~+/%=-]{6,}"
    r"|(://[^/@\s:]*:)[^/@\s]+(?=@)",
    re.IGNORECASE,
)
# The environment variables that settings have read as `${NAME}` in this process.
read_by_settings: set[str] = set()


def is_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name.replace("_", "-")))


def hide_secrets(text: str) -> str:
    """Puts a variable's name in place of its value, and `***` in place of anything else that looks like a key."""
    values = {
        name: value.strip() for name, value in os.environ.items() if name in read_by_settings or is_secret_name(name)
    }
    for name, value in sorted(values.items(), key=lambda pair: -len(pair[1])):
        if len(value) >= SHORTEST:
            text = text.replace(value, f"${{{name}}}")
    return INTRODUCED.sub(lambda match: f"{match[1] or match[2]}***", text)
