"""One small call of each kind of operator. Widths are those of `models`, so that programs are shared."""

import torch

import tilegate as tg

HIDDEN, INNER, EXPERTS, TOP_K = 64, 32, 4, 2
KEY_HEADS, VALUE_HEADS, KEY_WIDTH, VALUE_WIDTH = 1, 2, 16, 32
HEADS, LATENT, ROTARY, NO_ROTARY, CHOSEN = 4, 48, 16, 48, 8
SM_SCALE = (NO_ROTARY + ROTARY) ** -0.5


def moe_arguments(tokens, experts=EXPERTS):
    weights, ids = torch.rand(tokens, experts).topk(TOP_K)
    w_gate_up, w_down = torch.randn(experts, 2 * INNER, HIDDEN) / 8, torch.randn(experts, HIDDEN, INNER) / 8
    return torch.randn(tokens, HIDDEN), w_gate_up, w_down, ids, weights


def _recurrence(tokens):
    q, k = torch.randn(2, tokens, KEY_HEADS, KEY_WIDTH)
    v = torch.randn(tokens, VALUE_HEADS, VALUE_WIDTH)
    return q.clone(), k.clone(), v, -torch.rand(tokens, VALUE_HEADS), torch.rand(tokens, VALUE_HEADS)


def _states(count):
    return torch.randn(count, VALUE_HEADS, KEY_WIDTH, VALUE_WIDTH)


def prefill_arguments(tokens):
    cuts = torch.randint(tokens, (tokens // 3,)).sort().values.tolist()
    return *_recurrence(tokens), torch.tensor([0, *cuts, tokens], dtype=torch.int32), _states(len(cuts) + 1)


def step_arguments(tokens):
    return *_recurrence(tokens), _states(tokens)


def attention_arguments(tokens):
    q, kv = torch.randn(tokens, HEADS, LATENT + ROTARY), torch.randn(2 * tokens, 1, LATENT + ROTARY)
    return q, kv, torch.randint(-1, 2 * tokens, (tokens, 1, CHOSEN), dtype=torch.int32)


def moe(x, w_gate_up, w_down, ids, weights, ops=tg):
    return (ops.moe(x, w_gate_up, w_down, ids, weights),)


def prefill(q, k, v, log_gate, beta, cu_seqlens, initial_state, ops=tg):
    return ops.linear_attention(q, k, v, log_gate, beta, True, cu_seqlens, initial_state, l2norm=True)


def step(q, k, v, log_gate, beta, pool, ops=tg):
    return ops.linear_attention_step(q, k, v, pool, None, log_gate, beta, True, l2norm=True)


def attention(q, kv, indices, ops=tg):
    return ops.sparse_mla(q, kv, indices, SM_SCALE, LATENT)


CALLS = {
    "moe": (moe, moe_arguments),
    "prefill": (prefill, prefill_arguments),
    "step": (step, step_arguments),
    "attention": (attention, attention_arguments),
}


def draw(name, tokens, device="cpu", seed=0):
    torch.manual_seed(seed)
    return [tensor.to(device) for tensor in CALLS[name][1](tokens)]


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


def assert_right(name, results, arguments):
    expected = CALLS[name][0](*(tensor.cpu() for tensor in arguments), ops=tg.reference)
    limit = 1e-5 if arguments[0].dtype == torch.float32 else 1e-2
    for result, values in zip(results, map(torch.as_tensor, expected), strict=True):
        assert (result.cpu().double() - values).norm() <= limit * values.norm()
