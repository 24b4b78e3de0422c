"""Each kind of layer in vLLM beside the same one in Transformers. One rank or several may run these."""

import inspect
from contextlib import nullcontext

import torch
from vllm.distributed import tensor_model_parallel_all_reduce

from tests.compat.vllm.checkpoints import CHOSEN, HIDDEN
from tests.compat.vllm.serving import DEVICE, LONGEST, PAGE_SIZE, PAGES

LIMIT = 1e-2
"""Relative RMS error of a layer in bf16, which rounds after each of its five or more steps."""
STEPS = [
    ({0: 70, 1: 1}, 0),
    ({0: 1, 1: 1, 2: 9}, 0),
    ({1: 1, 2: 20}, 0),
    ({1: 1, 2: 1, 0: 130}, 3),
    ({2: 1, 0: 1, 1: 1}, 2),
    ({0: 1}, 0),
]
"""How many tokens each sequence gets, and the padding: prompts, a first token alone, chunks and decoding."""


def error_of(actual, expected):
    return float((actual.float().cpu() - expected).norm() / expected.norm())


def _first(returned):
    return returned[0] if isinstance(returned, tuple) else returned


def tokens(*shape):
    return torch.randn(*shape, HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()


def check_experts(served, original, counts=(1, 7, 150), limit=LIMIT):
    """A router in bf16 may choose otherwise at a near tie, so one token in twenty may differ."""
    block, reference = (model.get_submodule("model.layers.1.mlp") for model in (served.model, original))
    for count in counts:
        x = tokens(count)
        expected = _first(reference(x[None].float())).view(count, -1)
        with served.without_caches(count):
            actual = block(x.to(DEVICE))
        if block.experts.moe_config.skip_final_all_reduce:
            actual = tensor_model_parallel_all_reduce(actual)
        errors = torch.tensor([*map(error_of, actual, expected)])
        assert errors.quantile(0.95) < limit, errors


def stream(served, call, x, after_warm_up):
    """Runs x [3, positions, hidden] by `STEPS`, and returns each sequence's rows of the result."""
    with served.without_caches(LONGEST):
        call(x[0].to(DEVICE), torch.arange(LONGEST, device=DEVICE))
    after_warm_up()
    table = (torch.randperm(PAGES - 1)[: 3 * LONGEST // PAGE_SIZE] + 1).view(3, -1)
    results = [torch.empty(0) for _ in x]
    for counts, padding in STEPS:
        spans = [range(len(results[i]), len(results[i]) + count) for i, count in counts.items()]
        rows = [x[i, span.start : span.stop] for i, span in zip(counts, spans, strict=True)]
        rows = torch.cat([*rows, x.new_full((padding, HIDDEN), torch.nan)])
        positions = torch.tensor([position for span in spans for position in span] + [0] * padding)
        with served.step(spans, table[[*counts]], padding):
            out = call(rows.to(DEVICE), positions.to(DEVICE)).float().cpu()
        for i, own in zip(counts, out.split([*counts.values(), padding]), strict=False):
            results[i] = torch.cat([results[i], own])
    return results, table


def check_recurrent(served, original, after_warm_up=lambda: None):
    (name, layer), *_ = served.config.compilation_config.static_forward_context.items()
    memory, x = served.allocate(name), tokens(3, LONGEST)
    takes_positions = "positions" in inspect.signature(layer.forward).parameters
    results, table = stream(served, lambda *given: layer(*given[: 1 + takes_positions]), x, after_warm_up)
    for actual, own in zip(results, x, strict=True):
        expected = _first(original.get_submodule(name)(own[None, : len(actual)].float()))[0]
        assert max(map(error_of, actual, expected)) < 2 * LIMIT
        assert error_of(actual, expected) < LIMIT
    others = torch.ones(PAGES, dtype=torch.bool).index_fill_(0, table[:, 0], False)
    assert (memory[others][1:] == -1).all()
    assert (memory[:, -256:] == -1).all()
    assert memory[0, :-256].cpu().unique().tolist() in ([0], [-1]), "padding has written to the null block"


def check_sparse(served, original, limit=LIMIT, after_warm_up=lambda: None):
    """FP8 scores rank a few positions otherwise, so Transformers attends to those that vLLM's layer chose."""
    layers = [layer.self_attn for layer in served.model.model.layers]
    indexers = [layer.indexer.k_cache.prefix for layer in layers if layer.indexer]
    memory, x = served.allocate(*indexers, *(layer.layer_name for layer in layers)), tokens(3, LONGEST)

    def call(rows, positions):
        return torch.cat([part for layer in layers for part in attend(layer, rows, positions)], dim=1)

    def attend(layer, rows, positions):
        if layer.indexer:  # dense attention makes no choice, and sees all
            seen = torch.arange(CHOSEN, device=DEVICE)
            layer.topk_indices_buffer[: len(rows)] = seen.where(seen <= positions[:, None], -1)
        out = tensor_model_parallel_all_reduce(layer(positions, rows))
        return out.float(), layer.topk_indices_buffer[: len(rows)].float()

    results, table = stream(served, call, x, after_warm_up)
    for result, own in zip(results, x, strict=True):
        for part, layer in zip(result.chunk(len(layers), dim=1), original.model.layers, strict=True):
            actual, chosen = part.split([HIDDEN, CHOSEN], dim=1)
            expected = _attend_to(chosen.long(), original, layer.self_attn, own[None, : len(part)].float())
            assert max(map(error_of, actual, expected)) < 2 * limit
            assert error_of(actual, expected) < limit
    assert (memory[torch.ones(PAGES, dtype=torch.bool).index_fill_(0, table.flatten(), False)] == -1).all()


def _attend_to(chosen, model, attention, x):
    def replace_choice(_module, _arguments, own):
        for position, (ours, theirs) in enumerate(zip(chosen.tolist(), own[0].tolist(), strict=True)):
            ours, theirs = set(ours) - {-1}, {each for each in theirs if each <= position}
            assert len(ours) == len(theirs)
            assert len(ours - theirs) <= len(ours) // 20
        return chosen.clamp(min=0)[None]

    positions = torch.arange(x.shape[1])[None]
    mask = (positions <= positions.T)[None, None]
    shared = {"prev_topk_indices": chosen.clamp(min=0)[None]} if attention.indexer is None else {}
    with attention.indexer.register_forward_hook(replace_choice) if attention.indexer else nullcontext():
        return attention(x, model.model.rotary_emb(x, positions), mask, position_ids=positions, **shared)[0][
            0
        ]
