"""Generates from a compiled step. It needs neither the compiler nor torch.

interface    what a step takes, and which state it keeps
settings     the arguments of `generate`, checked
sequences    one prompt on its way to an answer
pages        the paged caches' memory
scheduler    which tokens of which sequences the next step takes
packing      those as the step's arrays
memory       how many pages a device has room for
runner       the step on its device: state, and a recording for each padded size
engine       the loop over those, which callers and threads share
text         prompts to ids, and ids to text
answers      what a caller gets back, whole or as a stream
saved        a folder with all of a model
"""
