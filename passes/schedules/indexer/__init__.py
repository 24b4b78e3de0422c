"""The lightning indexer and exact top-k."""

from tilegate.passes.schedules.indexer import block_maxima, paged, scores, top_k
