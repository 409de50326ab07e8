"""The heavy half, which only jobs import."""

from fairl_steps.evaluate.statistics import Scored, accuracy
from fairl_steps.infer.responding import respond
from fairl_steps.lib.models.loading import plain_folder
from fairl_steps.train.sft import SftTrainer


class ScaledSftTrainer(SftTrainer):
    def method_loss(self, model, examples):
        return self.stage.scale * super().method_loss(model, examples)


def count(settings):
    return lambda completions: [one.text.count(settings.letter) for one in completions]


def brevity(spec, settings):
    samples = [responses[0] for _, responses in respond(spec, settings)]
    scores = [float(len(sample["response"]) <= settings.most) for sample in samples]
    return Scored(accuracy(scores), samples, scores)


def size(spec):
    weights = plain_folder(spec.model, spec.store).glob("*.safetensors")
    (spec.output / "bytes.txt").write_text(str(sum(file.stat().st_size for file in weights)))
