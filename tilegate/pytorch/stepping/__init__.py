"""A Transformers causal LM as one step over packed sequences, with its state in pools.

skeleton     a copy of the model without its weights, which we are free to change
files        a checkpoint's folder: its tensors, and how they are quantised
conversions  from those tensors to the model's
quantized    keeps the quantised ones packed
checkpoints  a folder's weights, read one at a time under the model's keys
batch        the step's tables, and the pools that layers ask for
attention    attention layers, bound to the paged caches
compression  keys that are pooled over groups of tokens
indexer      the indexers of sparse attention, with caches of their own
recurrent    convolutions and recurrences, bound to a slot for each sequence
step         the model's own forward, between looking up its ids and sampling
mixing       the check that no other op lets one token see another
importing    all that, as the "graph" stage
"""

from tilegate.pytorch.stepping.importing import import_step
