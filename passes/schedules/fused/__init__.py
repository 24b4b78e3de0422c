"""The one schedule that makes a tile program of any region of ordinary ops.

indices      flat offsets as linear forms, with the divisions that views and reshapes need
expressions  what one element is, from loads and scalar functions
nest         a region as expressions over rows and columns
accesses     how a tile of offsets is loaded
functions    the scalar functions, with torch's special values
reductions   reductions and scans of every type
program      expressions as tile ops
tiles        the tiles that suit a nest
schedule     the parts' blocks, and the launch
"""

from tilegate.passes.schedules.fused import schedule
