"""The lightning indexer and exact top-k."""

from tilegate.dialect.kernels.indexer import IndexerScores
from tilegate.passes.schedules.indexer import block_maxima, paged, top_k
from tilegate.passes.schedules.indexer.hopper import HopperScores
from tilegate.passes.schedules.indexer.scores import PortableScores
from tilegate.passes.schedules.schedule import register_schedules

register_schedules(IndexerScores, HopperScores, PortableScores)
