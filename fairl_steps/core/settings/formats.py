"""Which file names stand for which formats."""

import re
from pathlib import Path

MMLU_FILE = re.compile(r"(?P<subject>.+)_(?P<split>dev|val|test)\..+", re.IGNORECASE)
FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
    ".txt": "text",
}


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
