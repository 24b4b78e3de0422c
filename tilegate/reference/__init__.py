"""The operators in plain float64 NumPy, written from their definitions.

They take the arguments of their `tilegate` namesakes, as NumPy arrays or torch tensors, and return
float64 NumPy arrays. Nothing is rounded on the way, and no code is shared with the compiler.
"""

from tilegate.reference.attention import *  # noqa: F403
from tilegate.reference.experts import *  # noqa: F403
from tilegate.reference.formats import *  # noqa: F403
from tilegate.reference.indexer import *  # noqa: F403
from tilegate.reference.recurrence import *  # noqa: F403
