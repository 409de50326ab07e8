"""Makes GGUF with llama.cpp's own converter and quantiser, and tries it in llama.cpp's server."""

import shutil
import subprocess
import sys
from pathlib import Path

from fairl_steps.core.errors import UserError, brief
from fairl_steps.core.files import read_json, write_json
from fairl_steps.core.progress import say
from fairl_steps.core.runtime.packages import CONVERTER, llama_cpp_file
from fairl_steps.lib.data.chat import Chat
from fairl_steps.lib.generation.llama_server import GGUF, LlamaServer, llama_server
from fairl_steps.lib.models.loading import plain_folder
from fairl_steps.release.jobs import ReleaseSpec
from fairl_steps.release.modelfile import modelfile

OUTPUT_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}
TEXTS = ["Is 1234 + 56 = 1,290?", "def f(x):\n    return x  # café, 東京", "It's fine.\n\nThanks!"]


def _call(spec: ReleaseSpec, what: str, *words: object) -> None:
    done = subprocess.run(
        list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        print(done.stdout, flush=True)
        last = [line for line in done.stdout.splitlines() if "error" in line.lower() or "invalid" in line.lower()][-1:]
        raise UserError(f"{spec.where}: {what} failed: {''.join(last) or 'it gave no reason'}. The job's log has more.")


def _staged(spec: ReleaseSpec, chat: Chat) -> Path:
    """The model's folder, with the end of turn as its one end token, which is the one that GGUF records."""
    source, folder = plain_folder(spec.model, spec.store), spec.work / "staged"
    shutil.rmtree(folder, ignore_errors=True)
    usual, chat.tokenizer.eos_token = chat.tokenizer.eos_token, chat.tokenizer.convert_ids_to_tokens(chat.end_of_turn)
    chat.tokenizer.save_pretrained(folder)
    chat.tokenizer.eos_token = usual
    write_json(folder / "config.json", read_json(source / "config.json") | {"eos_token_id": chat.end_of_turn})
    # Some converters read the sentencepiece file, which Transformers no longer saves.
    for file in [
        *source.glob("*.safetensors*"),
        *source.glob("pytorch_model*"),
        *spec.model.root.folder.glob("*.model"),
    ]:
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    return folder


def _check_as_served(server: LlamaServer, chat: Chat) -> None:
    turns = [{"role": "assistant" if n % 2 else "user", "content": text} for n, text in enumerate(TEXTS)]
    for asked in (turns[:1], turns):
        if chat.tokenizer.chat_template:
            text, ours = (
                server.post("/apply-template", {"messages": asked})["prompt"],
                chat.encode(chat.ask(asked, None)),
            )
        else:
            text, ours = asked[-1]["content"], chat.encode_plain(asked[-1]["content"])
        if (theirs := server.tokenize(text, add_bos=True)) != ours:
            place = next((n for n, pair in enumerate(zip(ours, theirs, strict=False)) if len(set(pair)) > 1), 0)
            found, wanted = (brief(chat.decode(ids[place : place + 8])) for ids in (theirs, ours))
            raise UserError(f"llama-server gives a prompt other token ids than training did: {found} for {wanted}.")
    if server.force(ours, chat.end_of_turn)["stop_type"] != "eos":
        raise UserError(f"llama-server does not end a reply at {chat.decode([chat.end_of_turn])}.")
    say("llama-server gives prompts the same token ids, and ends a reply at the end of turn")


def write_gguf(spec: ReleaseSpec, chat: Chat, folder: Path) -> None:
    quantize, file = spec.settings.quantize, folder / GGUF
    folder.mkdir()
    # Quantised from float32, so that the weights are rounded once.
    whole, kind = (spec.work / "whole.gguf", "f32") if quantize else (file, OUTPUT_TYPES[spec.settings.weights_dtype])
    converter = llama_cpp_file(spec.llama_cpp, CONVERTER)
    _call(
        spec,
        "llama.cpp's converter",
        sys.executable,
        converter,
        _staged(spec, chat),
        f"--outtype={kind}",
        f"--outfile={whole}",
        "--model-name=model",
    )
    if quantize:
        _call(spec, "llama-quantize", llama_cpp_file(spec.llama_cpp, "llama-quantize"), whole, file, quantize)
        whole.unlink()
    (folder / "Modelfile").write_text(modelfile(chat), encoding="utf-8")
    try:
        with llama_server(llama_cpp_file(spec.llama_cpp, "llama-server"), file, chat, 1024) as server:
            _check_as_served(server, chat)
    except UserError as error:
        raise UserError(f"{spec.where}: {error} Try a later llama.cpp, or release it as safetensors.") from None
