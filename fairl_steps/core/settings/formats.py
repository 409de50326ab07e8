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
ARCHIVES = (".zst", ".bz2", ".xz")
COMPRESSED = (".gz", *ARCHIVES)
TEXT_FORMATS = ("json", "csv", "tsv", "text")


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get((Path(name.stem) if name.suffix in COMPRESSED else name).suffix)
