"""The short causal convolution."""

from tilegate.frontend.dispatch import Array, as_name, call


def causal_conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    cu_seqlens: Array,
    pool: Array,
    slots: Array,
    activation: str | None = None,
) -> tuple[Array, Array]:
    """A depthwise convolution of the packed sequences x [T, C] by weight [C, W]: y [T, C], and the pool.

    Row slots[i] of pool [S, W - 1, C] holds the inputs that came before sequence i, the oldest first, and
    is updated in place. A sequence whose slot is negative starts from zeros and leaves nothing behind.
    Tokens outside every sequence of cu_seqlens [N + 1] give zeros. `activation` is "silu" or None.
    """
    return call(
        "CausalConv",
        {"x": x, "weight": weight, "cu_seqlens": cu_seqlens, "pool": pool, "slots": slots},
        {"bias": bias},
        {"x": "T", "cu_seqlens": "N+1", "pool": "S", "slots": "N"},
        activation=as_name(activation),
    )
