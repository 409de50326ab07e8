"""`fairl check` finds every mistake in one round, and no bad input hangs it or ends in a traceback."""

import errno
import json
from pathlib import Path

import pytest
from project import stage
from tiny import save_model

from fairl_steps.core.errors import UserError
from fairl_steps.core.runtime.worker import diagnose
from fairl_steps.core.secrets import hide_secrets


def test_mistakes_of_every_kind_are_reported_in_one_round(project):
    data = {"rows": "rows.jsonl", "lost": "gone.jsonl", "torn": project.write("torn.jsonl", "{")}
    stages = {
        "typos": stage("sft", epocs=1, warmpu=1, batch_size=0),
        "after": stage("dpo", **{"from": "typos"}),
        "astray": stage("sft", data="rwos"),
        "hungry": stage("sft", data="lost"),
        "options": stage("sft", lora={"target_modules": ["q_porj"]}, trainer={"nonsense": 1, "optim": "lomo"}),
    }
    output = project.set(data=data, stages=stages, sed=3).cli("check", fails=True)
    expected = ["sed: unknown key", "epocs: unknown", "warmpu: unknown", "typos.batch_size: found 0", "called 'rwos'"]
    expected += ["no 'gone.jsonl'", "torn.jsonl, line 1", "called 'q_porj'", "trainer.nonsense", "trainer.optim needs"]
    lines = output.partition("error: ")[2].splitlines()
    assert [sum(text in line for line in lines) for text in expected] == [1] * len(expected), output
    assert len(lines) == len(expected), "and none that only follows from another"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim": "adamw_torch_8bit"}, "torchao"),
        ({"optim": "schedule_free_adamw"}, "schedulefree"),
        ({"optim": "galore_adamw"}, "galore"),
        ({"report_to": "mlflow"}, "mlflow, which is not installed"),
        ({"use_liger_kernel": True}, "pip install 'liger_kernel'"),
    ],
)
def test_a_trainer_option_whose_package_is_missing_is_a_mistake(project, options, message):
    assert message in project.set(stages={"s": stage("sft", trainer=options)}).cli("check", fails=True)


@pytest.fixture
def large(project):
    """Llama 3's 8B architecture. A check builds it without weights."""
    file = Path(save_model("large"), "config.json")
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": False}
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "layer_types"} | sizes))
    return project.set(model="large", stages={"s": stage("sft")})


def test_a_stage_that_cannot_fit_its_gpu_is_refused_with_a_way_out(large):
    assert "will not fit one H100 of 80" in large.cli("check"), "a warning, while the GPU is not known"
    large.write("profiles/slurm/site.yaml", "gpu_type: nvidia_h100_80gb_hbm3")
    refusal = large.cli("check", fails=True)
    # 8.03 billion weights, each with a gradient and two moments, in float32.
    assert "120 for weights and optimizer alone" in refusal and "add `lora`" in refusal
    assert "GiB per GPU will not fit" not in large.cli("check", "--set", "stages.s.lora=true")
    large.write("profiles/slurm/site.yaml", "gpu_type: new\ngpu_memory: 288GB")
    assert "will not fit" not in large.cli("check")


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 30))
SFT = "data: {rows: rows.jsonl}\nstages: {s: {method: sft, data: rows, %s}}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES, "more than 100,000 values"),
        (MERGES, "more than 100,000 values"),
        ("model: m\n" + SFT % "snapshots: 1000000", "less than or equal to 10000"),
        ("model: m\n" + SFT % "snapshot_steps: 1, max_steps: 1000000", "the limit is 10,000"),
        ("name: a\nseed: !!int abc", "line 2: this is not valid YAML: 'abc' is no int"),
        ("seed: !!bool maybe", "'maybe' is no bool"),
        ("seed: !!timestamp soon", "'soon' is no timestamp"),
        ("model: ~nobody/m\n" + SFT % "", "line 1: model: "),
        ("model: ~no-such-user/m\n" + SFT % "", "a user who does not exist"),
        ("results: ~no-such-user/r\ndata: {rows: rows.jsonl}", "a user who does not exist"),
        (f"data: {{rows: {'a' * 300}.jsonl}}", "data.rows.path: "),
    ],
    ids=range(11),
)
def test_a_hostile_config_gets_a_message(project, text, message):
    project.write("run.yaml", text)
    assert message in project.cli("check", fails=True)


def test_a_value_on_the_command_line_has_the_same_limits(project):
    project.set()
    flow = "{" + ", ".join(ALIASES.splitlines()) + "}"
    assert "more than 100,000 values" in project.cli("check", "--set", f"seed={flow}", fails=True)
    assert "not valid YAML" in project.cli("check", "--set", "seed=!!int abc", fails=True)


def test_a_secret_in_a_rewards_exception_reaches_neither_console_nor_logs(project, monkeypatch):
    monkeypatch.setenv("JUDGE", "plain-looking-value")
    monkeypatch.setenv("OPENAI_API_KEY", "another-value")
    code = "import os\ndef f(prompts, completions, key):\n    raise ValueError([key, os.environ['OPENAI_API_KEY']])\n"
    reward = {"function": f"{project.write('leaky.py', code)}:f", "kwargs": {"key": "${JUDGE}"}}
    with pytest.raises(UserError) as raised:
        project.run(stages={"s": stage("grpo", rewards=[reward])})
    assert "['${JUDGE}', '${OPENAI_API_KEY}']" in str(raised.value)


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("401 for url: https://h/v1?api_key=abc123def&n=2", "401 for url: https://h/v1?api_key=***&n=2"),
        ("{'Authorization': 'Bearer abc.def-123'}", "{'Authorization': 'Bearer ***'}"),
        ("postgres://me:hunter2@db/x", "postgres://me:***@db/x"),
        ("bad key sk-proj-0123456789abcdef.", "bad key sk-***"),
        ("the task-specific_heading_of_a_row", "the task-specific_heading_of_a_row"),
    ],
)
def test_what_looks_like_a_key_is_hidden(text, hidden):
    assert hide_secrets(text) == hidden


def test_a_full_disk_is_called_one_however_a_library_words_it(project):
    import torch

    spec, errors = project.set(stages={"s": stage("sft")}).plan().job("s").spec, [OSError(errno.EDQUOT, "")]
    with pytest.raises((RuntimeError, OSError)) as raised:
        torch.save(torch.zeros(10**6), "/dev/full")
    errors += [raised.value, RuntimeError("basic_ios::clear: iostream error")]
    assert {diagnose(error, spec)[0] for error in errors} == {"disk"}
