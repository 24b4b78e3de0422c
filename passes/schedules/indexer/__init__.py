"""The lightning indexer and exact top-k."""

from tilegate.passes.schedules.indexer import block_maxima, scores, top_k
