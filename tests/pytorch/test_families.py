"""The table of docs/families.md is true."""

import copy
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import tilegate as tg
from tests.generation.models import TIGHT, greedy, logits_of, model_of, prompts_of
from tests.pytorch.models import padded_batch
from tilegate.compiling import open_pipeline
from tilegate.pytorch import patch

_PAGE = (Path(__file__).parents[2] / "docs/families.md").read_text()
ROWS = {
    family: [set(filter(None, kinds.strip().lower().split(", "))) for kinds in columns]
    for families, *columns in re.findall(r"^\| (`.*`) \|([^|]*)\|([^|]*)\| Yes \|$", _PAGE, re.MULTILINE)
    for family in re.findall(r"`(\w+)`", families)
}
"""What `patch` takes, and what `tg.compile` takes besides."""
KINDS = {
    "attention": "attention",
    "moe": "experts",
    "linear_attention": "recurrence",
    "linear_attention_step": "recurrence",
    "paged_attention": "attention",
    "sparse_mla_decode": "sparse attention",
    "sparse_mla": "sparse attention",
    "lightning_indexer": "indexer",
    "block_maxima": "indexer",
}
BATCH = [tg.Spec(("B", "T"), "i64")] * 2


def every_family(*in_every_run):
    families = [
        pytest.param(family, marks=[pytest.mark.slow] * (family not in in_every_run)) for family in ROWS
    ]
    return pytest.mark.parametrize("family", families)


def kinds_of(operators):
    names = {re.sub("(?<=.)(?=[A-Z])", "_", operator).lower() for operator in operators}
    return {KINDS[name] for name in names & KINDS.keys()}


def generated(model):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**padded_batch(), **options, do_sample=False).logits)


@every_family("bailing_hybrid", "mamba2", "minimax", "llama4_text", "minimax_m3_vl_text")
@pytest.mark.filterwarnings("error:.*stays as it is")
def test_patch_takes_what_the_table_says(family, operators_run):
    patched = copy.deepcopy(model := model_of(family))
    with suppress(tg.InputError):
        patch(patched)
    torch.testing.assert_close(generated(patched), generated(model), atol=1e-4, rtol=0)
    assert kinds_of(operators_run) == ROWS[family][0]


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


@every_family()
@torch.no_grad()
def test_a_family_compiles_for_any_length_to_the_operators_that_the_table_says(family):
    model = Logits(copy.deepcopy(model_of(family)))
    module = tg.compile(model, *BATCH, target="cpu")
    assert kinds_of(re.findall(r'"tg\.(\w+)"', module.ir("graph"))) == set.union(*ROWS[family])
    assert not re.search(
        "code generator|stays as it is|only where: (?!(B|T) >= 1$)", module.explain(), re.MULTILINE
    )
    for length in 1, 2, 7, 64:
        ids = torch.tensor(prompts_of(length, length))
        given = ids, torch.ones_like(ids)
        torch.testing.assert_close(module(*given), model(*given), atol=1e-4, rtol=0)
    ids, mask = padded_batch().values()
    torch.testing.assert_close(module(ids, mask)[mask > 0], model(ids, mask)[mask > 0], atol=1e-4, rtol=0)


@every_family("llama4_text")
def test_in_bf16_too_nothing_is_left_to_iree(family):
    graph = open_pipeline(Logits(copy.deepcopy(model_of(family)).bfloat16()), BATCH, "cpu").text_at("graph")
    assert "tg.call" not in graph and "tg.left" not in graph


@every_family()
def test_a_family_generates(family):
    model, prompts = model_of(family), prompts_of(21, 1, 7, 37, 4)
    with tg.LanguageModel(model, "cpu", **TIGHT) as lm:
        assert lm.generate(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]
        np.testing.assert_allclose(lm.logits(prompts[3]), logits_of(model, prompts[3]), atol=1e-4)
        assert kinds_of(re.findall(r'"tg\.(\w+)"', lm.module.ir("graph"))) == set.union(*ROWS[family])
        assert not re.search("code generator|stays as it is", lm.module.explain())
