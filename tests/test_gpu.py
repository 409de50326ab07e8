"""The checks that need CUDA: `make test-gpu`."""

import warnings
from dataclasses import replace

import families
import pytest
import torch
from project import METHODS, assert_same_weights, stage
from test_distributed import LAYOUTS, compare_with_one_process
from test_forward import ARCHITECTURES, TOKENIZER, branching_sequences, generated
from test_speedups import adapted_twice, gradient_of
from tiny import make_model, save_model

from fairl_steps.core.runtime.packages import vllm_command
from fairl_steps.core.settings.generation import Sampling
from fairl_steps.core.settings.resources import Vllm
from fairl_steps.lib.data.chat import Sequence
from fairl_steps.lib.generation.backends import BuiltIn
from fairl_steps.lib.generation.next_token import Request
from fairl_steps.lib.prefix.batches import batch_of
from fairl_steps.lib.prefix.forward import limits_of, patch_forward_for_log_probs
from fairl_steps.lib.prefix.shortcuts import use_shortcuts
from fairl_steps.lib.probe.choice import take_shortcuts

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_vllm = pytest.mark.skipif(not vllm_command(Vllm()), reason="needs vLLM")
# Sizes that fused kernels and vLLM accept.
WIDE = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "initializer_range": 0.03}


@pytest.mark.parametrize("kernel", ["sdpa", "eager", "flash_attention_2"])
@pytest.mark.parametrize("window", [None, 5])
def test_fused_kernels_agree_with_the_stock_path(kernel, window):
    if "flash" in kernel:
        pytest.importorskip("flash_attn")
    outputs = []
    for share in (False, True):
        model = make_model(TOKENIZER, "mistral", sliding_window=window, **WIDE).to("cuda", torch.bfloat16)
        model.set_attn_implementation(kernel)
        assert take_shortcuts(model, share).shared_prefixes == share
        patch_forward_for_log_probs(model)
        log_probs = model(**batch_of(branching_sequences(), 0, "cuda"), fused_lm_head=True).log_probs
        log_probs.mean().backward()
        outputs.append((log_probs, model.model.layers[0].self_attn.k_proj.weight.grad.float()))
    torch.testing.assert_close(outputs[0][0], outputs[1][0], atol=0.05, rtol=0)
    assert torch.cosine_similarity(outputs[0][1].flatten(), outputs[1][1].flatten(), 0) > 0.99


@pytest.mark.parametrize("head_size", [64, 256])
def test_a_walk_with_joined_attention_gives_the_stock_paths_gradients(head_size):
    rows, gradients = [Sequence.of([5] * 300 + [6 + n] * n, [7 + n] * 9) for n in range(16)], []
    for share in (False, True):
        model = make_model(TOKENIZER, **WIDE | {"head_dim": head_size}).to("cuda", torch.bfloat16)
        taken = take_shortcuts(model, share, learning=True)
        assert taken.joined_attention == taken.chunked_walk == share
        limits_of(model).tokens = 200
        patch_forward_for_log_probs(model)
        model(**batch_of(rows, 0, "cuda"), fused_lm_head=True).log_probs.mean().backward()
        gradients.append(model.model.layers[0].self_attn.k_proj.weight.grad.float().flatten())
    assert torch.cosine_similarity(*gradients, 0) > 0.99


@pytest.mark.parametrize("name", families.FAMILIES)
def test_every_family_passes_the_probe(name, capsys):
    model = families.make(name)[0].to("cuda", torch.bfloat16)
    taken = take_shortcuts(model, learning=True, generating=True, autocast=torch.bfloat16)
    assert taken.sampler_cache and "warning" not in capsys.readouterr().err


def test_an_adapters_gradient_is_pefts():
    expected, found = (gradient_of(model.cuda(), autocast=True) for model in adapted_twice("qwen2", torch.bfloat16))
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_the_sampler_equals_generate():
    stock, shared = (make_model(TOKENIZER, tie_word_embeddings=False).cuda() for _ in range(2))
    assert take_shortcuts(shared, generating=True).sampler_cache
    assert generated(shared, repetition_penalty=1.2, concurrency=3) == generated(stock, repetition_penalty=1.2)


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES))
def test_replayed_steps_sample_what_launched_ones_do(architecture):
    model = make_model(TOKENIZER, architecture, **ARCHITECTURES[architecture]).cuda()
    taken = take_shortcuts(model, generating=True)
    requests = [Request([5 + n] * (3 + 9 * n), (n,)) for n in range(20)]
    backend = BuiltIn(model, Sampling(temperature=1, max_new_tokens=270, concurrency=48), [3, 40], 512)
    replayed = backend.generate(requests, 3)
    use_shortcuts(model, replace(taken, cuda_graphs=False))
    pairs = zip(sum(replayed, []), sum(backend.generate(requests, 3), []), strict=True)  # noqa: RUF017
    assert sum(one == other for one, other in pairs) >= 58  # A draw can fall within rounding of a boundary.


def test_no_layer_waits_for_the_gpu():
    counts = []
    for layers in (2, 6):
        model = make_model(TOKENIZER, num_hidden_layers=layers, **WIDE).to("cuda", torch.bfloat16)
        take_shortcuts(model)
        patch_forward_for_log_probs(model)
        batch = batch_of(branching_sequences(), 0, "cuda")
        model(**batch, fused_lm_head=True).log_probs.sum().backward()
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            model(**batch, fused_lm_head=True).log_probs.sum().backward()
        torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))
    assert 0 < counts[0] == counts[1]


def test_memory_grows_linearly_with_length():
    model = make_model(TOKENIZER, vocab_size=150_000, **WIDE).to("cuda", torch.bfloat16)
    take_shortcuts(model)
    patch_forward_for_log_probs(model)
    peaks = []
    for length in (2000, 4000, 8000):
        torch.cuda.reset_peak_memory_stats()
        pair = [Sequence.of([5] * (length * 3 // 4), [side] * (length // 4)) for side in (6, 7)]
        model(**batch_of(pair, 0, "cuda"), fused_lm_head=True).log_probs.sum().backward()
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] < 2.2 * peaks[1] < 2.2**2 * peaks[0]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "changes",
    [{}, {"lora": True, "precision": "fp16"}, {"lora": True, "quantize": "nf4"}, {"lora": True, "quantize": "int8"}],
)
def test_every_method_trains_and_merges(project, method, changes):
    project.run(model=save_model("wide", **WIDE), stages={"s": stage(method, memory_snapshot=True, **changes)})
    assert project.read("stages/s/manifest.json")["hardware"]["device"] == torch.cuda.get_device_name()
    assert project.path("stages/s/memory.pickle").stat().st_size and project.path("models/s/config.json").exists()


def test_deterministic_mode_repeats_exactly(project):
    builds = []
    for store in ("one", "two"):
        project.set(store=store, stages={"s": stage("dpo", deterministic=True)}).snakemake("s")
        builds.append(project.weights("s"))
    assert_same_weights(*builds)


def test_a_frozen_reference_leaves_the_gpu_between_uses(project):
    trainer = project.trainer("s", stages={"s": stage("grpo", resources={"offload": "frozen"})})
    trainer.step_micro_batches(0)
    assert trainer.ref_model.device.type == "cpu"


@needs_two
@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_gpus_give_one_s_update(project, layout):
    """Also zero3-empty, on a real sharded save."""
    resources, cases = LAYOUTS[layout]
    compare_with_one_process(project, resources | {"gpus": 2}, [(m, c | {"precision": "fp32"}) for m, c in cases], 1e-3)


@needs_vllm
@pytest.mark.parametrize("resources", [{}, pytest.param({"gpus": 2, "rollout_gpus": 1}, marks=needs_two)])
def test_vllm_samples_from_the_trained_weights(project, resources):
    settings = stage("grpo", backend="vllm", rollout_epochs=1, max_length=256, learning_rate=0.01, resources=resources)
    project.set(
        model=save_model("wide", **WIDE),
        stages={"s": settings},
        inference={"i": {"data": "rows", "backend": "vllm", "max_new_tokens": 4}},
    )
    project.snakemake("all")
    assert all(line["vllm/log_prob_gap"] < 0.1 for line in project.read("stages/s/metrics.jsonl"))
    assert len(project.read("inference/i/s/responses.jsonl")) == 12
