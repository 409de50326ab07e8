"""A stage's examples, tokenised once and kept on disk: the preflight job makes them, and training reads them."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Protocol

import numpy as np
import pyarrow as pa

from fairl_steps.core.errors import UserError
from fairl_steps.core.files import flush_to_disk, hash_value, read_json, read_json_or, write_json
from fairl_steps.core.progress import Progress, warn
from fairl_steps.core.runtime.supervisor import outside_packages
from fairl_steps.core.settings.rl import Rl
from fairl_steps.core.specs import DataRef
from fairl_steps.core.store.artifacts import Store, damaged_files, describe_outputs
from fairl_steps.core.store.locks import lock
from fairl_steps.lib.data.chat import Chat
from fairl_steps.lib.data.examples import E, Encoder, Encoding, Example, demonstration, encode_rows
from fairl_steps.lib.data.stored import read_split
from fairl_steps.lib.data.values import RowCounts
from fairl_steps.train.jobs import TrainSpec

CONTENTS = "contents.json"
SCHEMA = pa.schema(
    {"ids": pa.list_(pa.list_(pa.int32())), "trained": pa.list_(pa.list_(pa.bool_())), "extra": pa.string()}
)


class Encodes(Protocol[E]):
    """What a method's trainer says of its rows."""

    example_class: type[E]
    encode: Encoder[E]


class Examples(Generic[E]):
    """Examples that are mapped into memory, not loaded. `order` repeats and samples them as the mixture says."""

    def __init__(self, files: list[Path], weights: list[float], seed: int, example_class: type[E]) -> None:
        self.example_class = example_class
        self.tables = [pa.ipc.open_file(pa.memory_map(str(file))).read_all() for file in files]
        chosen = []
        for source, (table, weight) in enumerate(zip(self.tables, weights, strict=True)):
            size = math.ceil(round(len(table) * weight, 6))
            rows = np.random.default_rng([seed, source]).permutation(len(table))
            chosen.append(np.stack([np.full(size, source), np.sort(np.resize(rows, size))], axis=1))
        self.order = np.concatenate(chosen)

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> E:
        source, row = self.order[index].tolist()
        return self.example_class.from_record(self.tables[source].slice(row, 1).to_pylist()[0])

    def __iter__(self) -> Iterator[E]:
        return (self[index] for index in range(len(self)))


@dataclass
class StageData(Generic[E]):
    train: Examples[E]
    validation: Examples[E]
    # The rows of an RL stage's added supervised loss.
    supervised: Examples[Example] | None
    report: dict[str, Any]

    @property
    def longest(self) -> int:
        return int(max(report["tokens"]["max"] for report in self.report["data"].values()))


def _write(folder: Path, rows_folder: Path, data: DataRef, chat: Chat, encode: Encoder[E], encoding: Encoding) -> None:
    tally = RowCounts()
    lengths: list[int] = []
    progress = Progress(f"tokenising {data.name}, row", read_json(rows_folder / "report.json")["rows_kept"])

    def examples(split: str) -> Iterator[dict[str, Any]]:
        for _, made in encode_rows(read_split(rows_folder, split), data, chat, encode, encoding, tally):
            lengths.extend(max(len(sequence.ids) for sequence in example.sequences) for example in made)
            yield from (example.to_record() for example in made)
            if tally.rows_read % 10_000 == 0:
                progress.update(tally.rows_read)

    for split in ("train", "validation"):
        with pa.ipc.new_file(str(folder / f"{split}.arrow"), SCHEMA) as writer:
            records = examples(split)
            while batch := list(islice(records, 2048)):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, SCHEMA))
    lengths.sort()
    spread = [(lengths or [0])[int(share * max(0, len(lengths) - 1))] for share in (0.5, 0.95, 1)]
    tokens = dict(zip(("median", "p95", "max"), spread, strict=True)) | {"total": sum(lengths)}
    write_json(folder / "rows.json", tally.report() | {"tokens": tokens})


def _is_intact(folder: Path) -> bool:
    contents = read_json_or(folder / CONTENTS, None)
    return contents is not None and not damaged_files(folder, contents)


def _tokenized(spec: TrainSpec, data: DataRef, chat: Chat, encode: Encoder[E], encoding: Encoding) -> Path:
    model, (rows_folder, rows) = spec.trained, Store(spec.store).open(data.id)
    decisive = [
        data.id,
        rows["output_hash"],  # Rows that are made from responses can come out otherwise under the same id.
        f"{encode.__module__}.{encode.__name__}",
        asdict(encoding),
        model.root.content,
        model.root.template,
        model.added_tokens,
        spec.version,
        outside_packages(spec),
    ]
    folder = spec.scratch / "tokens" / hash_value(decisive)[:16]
    with lock(folder.with_suffix(".lock"), f"waiting for {data.name} to be tokenised"):
        if folder.exists() and not _is_intact(folder):
            warn(f"the cached tokens of {data.name} are damaged, and are made again.")
            shutil.rmtree(folder)
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            _write(partial, rows_folder, data, chat, encode, encoding)
            write_json(partial / CONTENTS, describe_outputs(partial))
            flush_to_disk(partial)
            partial.rename(folder)
    return folder


def load_stage_data(spec: TrainSpec, chat: Chat, method: Encodes[E]) -> StageData[E]:
    stage, encode, kind = spec.settings, method.encode, method.example_class
    encoding = Encoding(stage.max_length - stage.reply_tokens, stage.overlong_rows)
    folders = [_tokenized(spec, spec.data[mix.name], chat, encode, encoding) for mix in stage.data]
    reports = {mix.name: read_json(folder / "rows.json") for mix, folder in zip(stage.data, folders, strict=True)}
    train = Examples(
        [folder / "train.arrow" for folder in folders], [mix.weight for mix in stage.data], spec.seed, kind
    )
    validation = Examples([folder / "validation.arrow" for folder in folders], [1] * len(folders), spec.seed, kind)
    tables, supervised = list(train.tables), None
    if isinstance(stage, Rl) and stage.sft_data:
        folder = _tokenized(
            spec, spec.data[stage.sft_data], chat, demonstration, Encoding(stage.max_length, "truncate")
        )
        reports[f"{stage.sft_data} (sft_data)"] = read_json(folder / "rows.json")
        supervised = Examples([folder / "train.arrow"], [1], spec.seed, Example)
        tables += supervised.tables
    for (name, report), table in zip(reports.items(), tables, strict=True):
        if not len(table):
            reasons = "; ".join(f"{reason} ({count})" for reason, count in report["dropped"].items())
            raise UserError(f"no row of data.{name} is left to train on. Dropped: {reasons}.")
    total = RowCounts(sum(report["rows_read"] for report in reports.values()))
    for report in reports.values():
        total.dropped.update(report["dropped"])
        total.notes.update(report["notes"])
        total.first_dropped = report["first_dropped"] | total.first_dropped
    sizes = {"train_examples": len(train), "validation_examples": len(validation)}
    return StageData(train, validation, supervised, total.report() | sizes | {"data": reports})
