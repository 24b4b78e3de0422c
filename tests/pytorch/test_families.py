"""The table of docs/families.md is true."""

import copy
import re
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

import tilegate as tg
from tests.generation.models import TIGHT, greedy, logits_of, model_of, prompts_of
from tests.pytorch.models import padded_batch
from tilegate.pytorch import patch

_PAGE = (Path(__file__).parents[2] / "docs/families.md").read_text()
ROWS = {
    family: (set(filter(None, kinds.strip().lower().split(", "))), answer.startswith("Yes"))
    for families, kinds, answer in re.findall(r"^\| (`.*`) \|([^|]*)\| (.*) \|$", _PAGE, re.MULTILINE)
    for family in re.findall(r"`(\w+)`", families)
}
KINDS = {
    "Moe": "experts",
    "LinearAttention": "recurrence",
    "LinearAttentionStep": "recurrence",
    "SparseMla": "sparse attention",
    "LightningIndexer": "indexer",
}
_IN_EVERY_RUN = {"bailing_hybrid", "mamba2", "minimax"}


def generated(model):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**padded_batch(), **options, do_sample=False).logits)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f not in _IN_EVERY_RUN)) for f in ROWS]
)
def test_patch_takes_what_the_table_says_and_names_what_it_leaves(family, operators_run):
    patched = copy.deepcopy(model := model_of(family))
    with warnings.catch_warnings(record=True) as said, suppress(tg.InputError):
        warnings.simplefilter("always")
        patch(patched)
    torch.testing.assert_close(generated(patched), generated(model), atol=1e-4, rtol=0)
    assert {KINDS[name] for name in operators_run} == ROWS[family][0]
    has_indexer = any(name.endswith("indexer") for name, _ in model.named_modules())
    assert any("Indexer stays" in str(w.message) for w in said) == (
        has_indexer and "indexer" not in ROWS[family][0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ROWS)
def test_a_family_generates_or_is_refused_as_the_table_says(family):
    model, prompts = model_of(family), prompts_of(21, 1, 7, 37, 4)
    if not ROWS[family][1]:
        with pytest.raises(tg.CompileError):
            tg.LanguageModel(model, "cpu")
        return
    with tg.LanguageModel(model, "cpu", **TIGHT) as lm:
        assert lm.generate(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]
        np.testing.assert_allclose(lm.logits(prompts[3]), logits_of(model, prompts[3]), atol=1e-4)
