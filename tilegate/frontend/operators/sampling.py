"""Choosing the next token."""

from tilegate.frontend.dispatch import Array, call


def sample(
    logits: Array, settings: Array, seeds: Array, slots: Array, latest: Array, seen: Array
) -> tuple[Array, Array, Array, Array]:
    """A token for each row of logits [N, V], and its log-probability under those logits as they are.

    A row of settings [N, 4] is the temperature, top-k, top-p and repetition penalty, which apply as in
    Transformers. Tokens that tie with the last one kept are kept too. seeds [N, 2] decide the draws.

    Row i has row slots[i] of the pools, or none if that is negative. Its token is written to latest [S]
    and marked in seen [S, V], whose tokens the penalty applies to. A row with a NaN or +inf gives -1.
    """
    rows = {"logits": logits, "settings": settings, "seeds": seeds, "slots": slots}
    pools = {"latest": latest, "seen": seen}
    return call("Sample", rows | pools, {}, dict.fromkeys(rows, "N") | dict.fromkeys(pools, "S"))
