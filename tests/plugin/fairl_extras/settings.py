"""The light half, which planning imports."""

from typing import Literal

from fairl_steps.core.plan.planner import identity
from fairl_steps.core.settings.base import Settings, key
from fairl_steps.core.settings.rewards import Reward
from fairl_steps.core.settings.tasks import Evaluation, Generative
from fairl_steps.core.specs import ModelRef, Spec
from fairl_steps.core.step import Step
from fairl_steps.merge.jobs import model_to_load
from fairl_steps.train.methods import Sft


class ScaledSft(Sft):
    implementation = "fairl_extras.work:ScaledSftTrainer"
    method: Literal["scaled_sft"]
    scale: float = key(2.0, "Factor of the loss.")


class Count(Reward):
    kind = "count"
    implementation = "fairl_extras.work:count"
    name: Literal["count"]
    letter: str = key("e", "The letter that earns a point.")


class Brevity(Generative, Evaluation):
    implementation = "fairl_extras.work:brevity"
    task: Literal["brevity"]
    most: int = key(20, "The most characters in a brief response.")


class SizeSettings(Settings):
    model: str = key(..., "A stage.")


class SizeSpec(Spec):
    model: ModelRef

    def models(self):
        return [self.model]


class Size(Step):
    name = "size"
    spec = SizeSpec
    implementation = "fairl_extras.work:size"
    sections = ("sizes",)
    settings = SizeSettings
    links = ("sizes/*",)

    @classmethod
    def add_jobs(cls, planner, section, name):
        model = model_to_load(planner, planner.config.section(section)[name].model, plain=True)
        spec = planner.add(
            cls, SizeSpec, name, ingredients={"model": identity(model)}, key=(section, name), model=model
        )
        planner.plan.links[f"sizes/{name}"] = spec.id
