"""A release's model card: its source's stages, its own form, and what it scored as it will be served."""

from fairl_steps.lib.models.adapters import lineage
from fairl_steps.lib.models.loading import load_config
from fairl_steps.lib.scores import wording
from fairl_steps.lib.scores.wording import Finding
from fairl_steps.merge.card import card_header, origin_and_stages
from fairl_steps.release.jobs import ReleaseSpec

USE = {
    "safetensors": "Load it with Transformers' `from_pretrained`, or serve it with vLLM.",
    "adapter": "Load it on its base with PEFT's `PeftModel.from_pretrained`.",
    "gguf": "Run it with `llama-server --model model.gguf --jinja`, or `ollama create NAME --file Modelfile`.",
}


def release_card(spec: ReleaseSpec, checks: list[Finding]) -> str:
    settings, root = spec.settings, spec.model.root
    stages = [manifest for _, manifest in lineage(spec.model, spec.store).stages]
    library = {"safetensors": "transformers", "adapter": "peft", "gguf": "gguf"}[settings.format]
    lines = [card_header(root, load_config(spec.model), False, library, settings.base), f"# {spec.name}\n"]
    lines += origin_and_stages(root, stages) if stages else []
    lines.append(
        f"\nReleased as {settings.format}, in {settings.quantize or settings.weights_dtype}. {USE[settings.format]}\n"
    )
    if not checks:
        return "\n".join([*lines, "It has not been checked against the model that was trained.\n"])
    runtime = "llama-server" if settings.format == "gguf" else "Transformers"
    lines += [f"These files were scored in {runtime}, and compared with their source on the same questions:\n"]
    lines += [
        "| Evaluation | Questions | Score | Its source's | Difference, with its 95% interval |",
        "|---|---|---|---|---|",
    ]
    for one in checks:
        scores = (wording.score(one[side], one["metric"]) for side in ("score", "source_score"))
        lines.append(f"| {' | '.join([one['task'], str(one.get('n', '')), *scores, wording.difference(one)])} |")
    return "\n".join([*lines, "", *(f"{one['message']}\n" for one in checks)])
