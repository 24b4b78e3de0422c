"""Turns a `torch.nn.Module` into the "graph" stage.

exporting       the model as a functional graph of ATen ops and ours
tracer          records the ops that a model calls, and decomposes like ones once
aliasing        tensors without values, their views, and writes to those
complex_pairs   complex numbers as pairs of reals
recording       the graph while it is being written
arguments       those of @main, to which a model may add
decompositions  ATen's ops as our operators, or as simpler ones
attention       how a Transformers model's attention and masks become ours
views           ops that change no bytes
slices          slices moved ahead of the work on a concatenation
symbols         torch's symbolic sizes as our formulas, and its guards as conditions
min_sizes       the conditions that torch leaves out
bounds          the indices that the model looks up, and the checks of them
aten_rules      ATen's ops as ordinary ops
indexing        the rules for gathers and scatters
ordinary        which nodes those rules can translate
partition       the ops that are left to IREE, in groups that each compute one array
functions       each group as a function of `linalg` ops
weights         the model's tensors, by their keys
state           writes to arguments and buffers, and the results that may not share their memory
transcript      the graph as text, by which the cache knows a model
translation     @main
"""

from tilegate.pytorch.importer.arguments import argument
from tilegate.pytorch.importer.translation import import_model
from tilegate.pytorch.importer.weights import LiveWeights

__all__ = ["LiveWeights", "argument", "import_model"]
