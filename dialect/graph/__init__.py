"""The `tg` dialect: operators on whole arrays, as the user wrote them.

Each op's `infer` is its verifier, and also the source of the front door's argument errors.
"""

from tilegate.dialect.graph.arrays import *  # noqa: F403
from tilegate.dialect.graph.linear_attention import *  # noqa: F403
from tilegate.dialect.graph.moe import *  # noqa: F403
from tilegate.dialect.graph.quantization import *  # noqa: F403
from tilegate.dialect.graph.sparse_mla import *  # noqa: F403
