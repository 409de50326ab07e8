"""What the manifest of any model in the store has, so that one which no stage has trained loads like the others."""

from typing import Any


def as_a_stage(method: str, vocabulary: int, dtype: str = "float32", **settings: object) -> dict[str, Any]:
    """Its folder holds `model/`, or `adapter/` for its pretrained model."""
    own = {"method": method, "lora": None, "quantize": None, "learning_rate": None} | settings
    untrained: dict[str, Any] = {"start": None, "data": {}, "examples": 0, "steps": 0, "snapshots": []}
    return untrained | {"settings": own, "vocabulary": vocabulary, "dtype": dtype}
