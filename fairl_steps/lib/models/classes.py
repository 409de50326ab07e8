"""Chooses the Transformers class that a model is loaded as."""

from functools import cache

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification

from fairl_steps.lib.models.families import is_wrapper

AutoClass = type[AutoModelForCausalLM | AutoModelForImageTextToText | AutoModelForSequenceClassification]


def has_score_head(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or [])


def has_scorer_class(config: PreTrainedConfig) -> bool:
    """Whether Transformers, or the model's own code, has a class for it as a reward model."""
    own_code = "AutoModelForSequenceClassification" in (getattr(config, "auto_map", None) or {})
    return own_code or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


@cache
def _scorer_class(model_type: str) -> type[PreTrainedModel]:
    """The backbone and one head, built and named as Transformers does it for the families that it covers."""
    config_class = CONFIG_MAPPING[model_type]
    backbone = MODEL_MAPPING[config_class]
    family = next(base for base in backbone.__mro__ if base.__name__.endswith("PreTrainedModel"))
    name = f"{backbone.__name__.removesuffix('Model')}ForSequenceClassification"
    # Transformers reads a class's module to learn which kernels it can use.
    members = {"config_class": config_class, "__module__": backbone.__module__}
    return type(name, (GenericForSequenceClassification, family), members)


def model_class(config: PreTrainedConfig, scorer: bool) -> AutoClass | type[PreTrainedModel]:
    """A wrapper is loaded whole, so that what is saved of it has the original architecture."""
    if not scorer:
        return AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM
    if has_scorer_class(config) or type(config) not in MODEL_MAPPING:
        return AutoModelForSequenceClassification
    return _scorer_class(config.model_type)


def without_weights(
    config: PreTrainedConfig, scorer: bool, trust_remote_code: bool, **options: object
) -> PreTrainedModel:
    """The architecture alone, which takes no memory."""
    chosen = model_class(config, scorer)
    with torch.device("meta"):
        if issubclass(chosen, PreTrainedModel):
            return chosen._from_config(config, **options)
        return chosen.from_config(config, trust_remote_code=trust_remote_code, **options)
