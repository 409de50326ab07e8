"""Tiny models and tokenizers, made on the spot."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
WORDS = "hello ping pong yes no the cat dog sat say user assistant system good bad A B C D"
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]


def make_tokenizer(template=CHATML, special=SPECIAL, eos="<|im_end|>", add_bos=False, words=WORDS, **options):
    """Byte-level, so it can spell anything, with a token for each word with and without a space before it."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=999, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([text for word in words.split() for text in (word, f" {word}")], trainer)
    if add_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    options = {"bos_token": "<s>", "eos_token": eos, "pad_token": eos, "chat_template": template} | options
    return PreTrainedTokenizerFast(tokenizer_object=core, **options)


def make_model(tokenizer, architecture="llama", seed=0, auto=AutoModelForCausalLM, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    if architecture == "gpt2":
        sizes |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    # Larger than usual, so that a wrong mask or position moves the output by far more than any tolerance.
    values = {"vocab_size": len(tokenizer), "initializer_range": 0.15, "tie_word_embeddings": True, **sizes, **tokens}
    torch.manual_seed(seed)
    return auto.from_config(AutoConfig.for_model(architecture, **values | changes)).eval()


def save_model(folder, tokenizer=None, **options):
    tokenizer = tokenizer or make_tokenizer()
    make_model(tokenizer, **options).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
