"""The `kernel` dialect: one op for each launch, still on whole arrays."""

from tilegate.dialect.kernels.arrays import *  # noqa: F403
from tilegate.dialect.kernels.kernel import *  # noqa: F403
from tilegate.dialect.kernels.linear_attention import *  # noqa: F403
from tilegate.dialect.kernels.moe import *  # noqa: F403
from tilegate.dialect.kernels.quantization import *  # noqa: F403
from tilegate.dialect.kernels.sparse_mla import *  # noqa: F403
