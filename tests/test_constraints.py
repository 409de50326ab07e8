"""`stop` strings and `json_schema`."""

import json

import jsonschema
import pytest
from tiny import CHATML, make_tokenizer, save_model

from fairl_steps.core.errors import UserError

SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "dog"]}, "age": {"type": "integer", "minimum": 1, "maximum": 20}},
    "required": ["pet", "age"],
    "additionalProperties": False,
}
SAMPLED = {"data": "rows", "temperature": 1, "samples": 3, "max_new_tokens": 40}


def responses(project, **changes):
    project.run(inference={"i": SAMPLED | changes}, forced=["i"])
    return project.read("inference/i/base/responses.jsonl")


@pytest.mark.parametrize("share", [True, False])
def test_random_weights_write_only_what_the_schema_allows(project, share):
    found = responses(
        project, json_schema=project.write("schema.json", "\ufeff" + json.dumps(SCHEMA)), share_prefixes=share
    )
    for line in found:
        jsonschema.validate(json.loads(line["response"]), SCHEMA)
    assert len({line["response"] for line in found}) > 5 and all(
        line["response"].startswith('{"pet": ') for line in found
    )


def test_a_template_that_opens_reasoning_still_gets_its_json(project):
    template = CHATML.replace("assistant\n' }}", "assistant\n<think>\n' }}")
    found = responses(project.set(model=save_model("thinks", make_tokenizer(template))), json_schema=SCHEMA)
    assert all(json.loads(line["parsed"]["content"])["age"] for line in found)


@pytest.mark.parametrize("share", [True, False])
def test_a_reply_ends_before_its_first_stop_string(project, share):
    whole, stops = [line["response"] for line in responses(project)], ["t", " s", "é"]
    cut = [text[: min((text.find(stop) for stop in stops if stop in text), default=None)] for text in whole]
    found = responses(project, stop=stops, share_prefixes=share)
    assert [line["response"] for line in found] == cut != whole
    assert all(
        line["finish_reason"] == "stop" for line, text in zip(found, whole, strict=True) if line["response"] != text
    )


def test_an_endpoint_is_sent_both_and_an_edited_schema_asks_again(project, api):
    job = {
        "data": "rows",
        "models": "hosted",
        "limit": 1,
        "stop": "x",
        "json_schema": project.write("s.json", json.dumps(SCHEMA)),
    }
    project.run(models={"hosted": {"url": api.url, "model": "m"}}, inference={"i": job})
    assert api.requests[0]["stop"] == ["x"] and api.requests[0]["response_format"]["json_schema"]["schema"] == SCHEMA
    project.write("s.json", json.dumps(SCHEMA, indent=2))
    assert not project.run()
    project.write("s.json", '{"type": "string"}')
    assert "i_hosted" in project.run()


@pytest.mark.parametrize(("text", "message"), [("{", "is not JSON"), ('{"type": "cat"}', "cannot constrain decoding")])
def test_a_broken_schema_is_named(project, text, message):
    with pytest.raises(UserError, match=message):
        project.run(inference={"i": SAMPLED | {"json_schema": project.write("s.json", text)}}, until="preflight")
