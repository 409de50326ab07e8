"""A release's model card: its source's stages, its own form, and what it scored as it will be served."""

from fairl_steps.core.store.artifacts import Store
from fairl_steps.lib.models.adapters import MOSTLY_KEPT, lineage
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


def rounding_note(spec: ReleaseSpec) -> str | None:
    """If merged weights are released in bf16 or less, and that loses much of what an adapter had learned."""
    settings = spec.settings
    is_narrow = settings.format != "adapter" and (settings.quantize or settings.weights_dtype == "bfloat16")
    merged = Store(spec.store).manifest(spec.model.merged) if spec.model.merged and is_narrow else None
    if merged and merged["kept_in_bf16"] < MOSTLY_KEPT:
        return f"Rounding to bf16 keeps about {merged['kept_in_bf16']:.0%} of the last adapter's update."
    return None


def release_card(spec: ReleaseSpec, checks: list[Finding]) -> str:
    settings, root = spec.settings, spec.model.root
    stages = [manifest for _, manifest in lineage(spec.model, spec.store).stages]
    library = {"safetensors": "transformers", "adapter": "peft", "gguf": "gguf"}[settings.format]
    lines = [card_header(root, load_config(spec.model), False, library, settings.base), f"# {spec.name}\n"]
    lines += origin_and_stages(root, stages) if stages else []
    lines.append(
        f"\nReleased as {settings.format}, in {settings.quantize or settings.weights_dtype}. {USE[settings.format]}\n"
    )
    if settings.format == "adapter" and spec.model.added_tokens:
        size = lineage(spec.model, spec.store).stages[-1][1]["vocabulary"]
        lines.append(f"It adds tokens, so call `resize_token_embeddings({size})` on the base first.\n")
    if rounding := rounding_note(spec):
        lines.append(f"{rounding}\n")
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
