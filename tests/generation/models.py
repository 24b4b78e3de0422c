"""Small models with Transformers' own answers, compiled so that a few tokens cross every kind of boundary."""

from functools import cache

import numpy as np
import torch

import tilegate as tg
from tests.pytorch.models import OTHERS, VOCABULARY, build

CONTEXT = 64
TIGHT = {"page_size": 4, "chunk_tokens": 16, "max_sequences": 3}


@cache
def model_of(family):
    model = build(family, **{"max_position_embeddings": CONTEXT} | OTHERS.get(family, {}))
    model.set_attn_implementation("eager")  # the only one with a soft cap
    return model


@cache
def compiled(family, **options):
    return tg.LanguageModel(model_of(family), **{"target": "cpu"} | TIGHT | options)


def prompts_of(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, VOCABULARY, length).tolist() for length in lengths]


def greedy(model, prompt, count, **options):
    ids = torch.tensor([prompt], device=model.device)
    whole = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return whole[0, len(prompt) :].tolist()


@torch.no_grad()
def logits_of(model, prompt):
    return model(torch.tensor([prompt], device=model.device)).logits[0].float().cpu().numpy()


def tokenizer_of_bytes():
    """Each of 94 tokens is a byte: ASCII's letters and some signs, and those of two Greek letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    text = "".join(map(chr, range(32, 123))) + "\N{GREEK SMALL LETTER LAMDA}\N{GREEK SMALL LETTER MU}"
    pieces = ["<pad>", "<s>", *dict.fromkeys(as_bytes.pre_tokenize_str(text)[0][0])]
    backend = Tokenizer(models.BPE({piece: place for place, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer, backend.decoder = as_bytes, decoders.ByteLevel()
    template = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}{% endfor %}<s>{{ opening or 'a' }}:"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", chat_template=template
    )
