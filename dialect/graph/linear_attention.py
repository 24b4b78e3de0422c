"""Linear attention."""

from tilegate.dialect.graph.arguments import (
    FLOATS,
    INDICES,
    Axes,
    Inputs,
    Options,
    Results,
    choice,
    flag,
    number,
)
from tilegate.dialect.ir.dtypes import BY_NAME, DType
from tilegate.dialect.ir.ops import ArrayOp, Promise, require
from tilegate.dialect.ir.symbolic import simplify, symbols_in

CHECKPOINT_UNIT = 64
"""Checkpoints fall between chunks, and every schedule's chunk divides this."""
WIDEST_KEY = 1024
STATE_AXES = {"kv": "H dk dv", "vk": "H dv dk"}
PER_SEQUENCE = ("initial_state", "slots", "checkpoint_starts")
RECURRENCE_DEFAULTS = {"gate": "log", "state_layout": "kv", "state_dtype": "f32"}


class LinearAttention(ArrayOp, name="tg.linear_attention"):
    """q, k, v, ... -> o, state or pool, [checkpoints]. Names are those of `tilegate.linear_attention`."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        options = {**RECURRENCE_DEFAULTS, **options}
        axes = Axes(inputs, dynamic=["B", "T", "N+1", "N", "slots", "checkpoints"])
        tokens = "B T" if _rank(inputs, "q") == 4 else "T"
        dtype = _match_tokens(axes, tokens, options)
        state = STATE_AXES[choice(options, "state_layout", list(STATE_AXES))]
        _match_sequences(axes, state)
        results = {"o": axes.array(f"{tokens} H dv", dtype)}
        if "pool" in inputs:
            results["pool"] = inputs["pool"]
        else:
            name = choice(options, "state_dtype", [kind.name for kind in FLOATS])
            results["state"] = axes.array(f"N {state}", BY_NAME[name])
        return results | _match_checkpoints(axes, state, options)

    def promises(self) -> list[Promise]:
        given, types = self.inputs, self.input_types
        written = [Promise("distinct", given["slots"], types["pool"].shape[0])] if "pool" in given else []
        if "cu_seqlens" not in given:
            return written
        sequences = simplify(types["cu_seqlens"].shape[0] - 1)
        return [
            Promise("offsets", given["cu_seqlens"], types["q"].shape[-3]),
            *(Promise("one_per_sequence", given.get(name), sequences) for name in PER_SEQUENCE),
            *written,
        ]


class LinearAttentionStep(ArrayOp, name="tg.linear_attention_step"):
    """q, k, v, pool, ... -> o, pool, [checkpoints]. Names are those of `tilegate.linear_attention_step`."""

    @classmethod
    def infer(cls, inputs: Inputs, options: Options) -> Results:
        options = {**RECURRENCE_DEFAULTS, **options}
        axes = Axes(inputs, dynamic=["B", "slots"])
        tokens = "B D" if _rank(inputs, "q") == 4 else "B"
        dtype = _match_tokens(axes, tokens, options)
        state = STATE_AXES[choice(options, "state_layout", list(STATE_AXES))]
        axes.match("pool", f"{'slots' if 'slots' in inputs else 'B'} {state}", FLOATS)
        axes.optional("slots", "B", INDICES)
        axes.optional("write_slots", "B", INDICES)
        axes.optional("checkpoints", f"{tokens} {state}", FLOATS)
        updated = {name: inputs[name] for name in ("pool", "checkpoints") if name in inputs}
        return {"o": axes.array(f"{tokens} H dv", dtype), **updated}

    def promises(self) -> list[Promise]:
        written = self.inputs.get("write_slots", self.inputs.get("slots"))
        return [Promise("distinct", written, self.input_types["pool"].shape[0])]


def _rank(inputs: Inputs, name: str) -> int:
    return len(inputs[name].shape) if name in inputs else 0


def _match_tokens(axes: Axes, tokens: str, options: Options) -> DType:
    """What each token brings. `tokens` names the axes that count them."""
    dtype = axes.match("q", f"{tokens} Hq dk", FLOATS)
    axes.limit("dk", WIDEST_KEY)
    axes.match("k", f"{tokens} Hk dk", "q")
    axes.match("v", f"{tokens} Hv dv", "q")
    queries, keys, values = axes["Hq"], axes["Hk"], axes["Hv"]
    require(
        keys == min(queries, values) and max(queries, values) % keys == 0,
        f"k: got {keys} heads, with {queries} in q and {values} in v; expected k to have as many heads "
        "as one of them, and the other a multiple of that",
    )
    axes.define("H", max(queries, values), "q" if queries >= values else "v")
    _match_gate(axes, tokens, options)
    axes.optional("beta", f"{tokens} H", FLOATS)
    if choice(options, "beta_activation", (None, "sigmoid", "double_sigmoid")):
        require("beta" in axes.inputs, "beta: got nothing; expected an array for beta_activation to act on")
    number(options, "scale")
    flag(options, "delta")
    flag(options, "l2norm")
    return dtype


def _match_gate(axes: Axes, tokens: str, options: Options) -> None:
    rank, kind = (
        _rank(axes.inputs, "log_gate"),
        choice(options, "gate", ("log", "linear", "softplus", "sigmoid")),
    )
    per_head = "H dk" if rank == _rank(axes.inputs, "q") else "H"
    axes.optional("log_gate", "H" if rank == 1 else f"{tokens} {per_head}", FLOATS)
    if kind in ("softplus", "sigmoid"):
        require(rank, f"log_gate: got nothing; expected an array for gate={kind!r} to act on")
    for name, pattern in (("A_log", "H"), ("dt_bias", per_head)):
        is_used = kind in ("softplus", "sigmoid") or name not in axes.inputs
        require(is_used, f"gate: got {kind!r}, which has no use for {name}; expected 'softplus' or 'sigmoid'")
        axes.optional(name, pattern, FLOATS)
    if kind == "sigmoid":
        number(options, "gate_bound")
        require(options["gate_bound"] < 0, f"gate_bound: got {options['gate_bound']}; expected less than 0")


def _match_sequences(axes: Axes, state: str) -> None:
    inputs = axes.inputs
    if "cu_seqlens" in inputs:
        axes.match("cu_seqlens", "N+1", INDICES)
        bounds, origin = axes.sizes["N+1"], "cu_seqlens"
        require(
            bounds != 0, "cu_seqlens: got an empty array; expected one entry more than there are sequences"
        )
        require("B" not in axes.sizes, f"q: got {inputs['q']}; expected shape [T, Hq, dk] with cu_seqlens")
        sequences = simplify(bounds - 1)
    else:
        sequences, origin = axes.sizes.get("B", 1), "q" if "B" in axes.sizes else "having no cu_seqlens"

    patterns = {
        "initial_state": (f"N {state}", FLOATS),
        "slots": ("N", INDICES),
        "checkpoint_starts": ("N", INDICES),
    }
    for name in filter(inputs.__contains__, patterns):
        axes.define("N", sequences, origin)
        # Sizes over different symbols can be compared only when the module is called.
        if origin == "cu_seqlens" and symbols_in((*inputs[name].shape, 0)[0]) != symbols_in(sequences):
            del axes.sizes["N"]
        axes.match(name, *patterns[name])
    axes.define("N", sequences, origin)

    if "pool" in inputs or "slots" in inputs:
        require("slots" in inputs, "slots: got nothing; expected each sequence's row of the pool")
        require(
            "initial_state" not in inputs, "initial_state: got it beside a pool; expected only one of them"
        )
        axes.match("pool", f"slots {state}", FLOATS)


def _match_checkpoints(axes: Axes, state: str, options: Options) -> Results:
    every = options.get("checkpoint_every")
    if every is None and not {"checkpoints", "checkpoint_starts"} & set(axes.inputs):
        return {}
    is_valid = type(every) is int and 0 < every < 2**31 and every % CHECKPOINT_UNIT == 0
    require(is_valid, f"checkpoint_every: got {every!r}; expected a positive multiple of {CHECKPOINT_UNIT}")
    axes.match("checkpoints", f"checkpoints {state}", FLOATS)
    has_starts = "checkpoint_starts" in axes.inputs
    require(has_starts, "checkpoint_starts: got nothing; expected each sequence's first row of checkpoints")
    return {"checkpoints": axes.inputs["checkpoints"]}
