"""A model's quantised weights, which stay packed on the device.

lazy      tensors whose types are known before they are read
packed    what stands in a layer for its weight
rounding  quantises a model's weights as they are loaded
matrices  a checkpoint's quantised matrix, in one of our formats
schemes   how each library stores such matrices
joining   a weight whose rows come from several of them, as stacked experts' do
"""
