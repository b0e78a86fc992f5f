"""The tolerances of the top-level modules, each with its reason.

The subpackages have tables of their own. "Precision" is `Jacobian.precision`, the relative error of
one product.
"""

import torch

# --- Finite differences ---

# The step of a central difference, relative to a typical entry of the state. Its rounding error
# is eps / step and its truncation error step^2, which balance near the cube root of eps. Float32's
# step is below that, so that it crosses fewer kinks, such as ReLU's.
DIFFERENCE_STEPS = {torch.float64: 1e-5, torch.float32: 1e-3}
# One step for both half precisions, near the cube root of float16's eps.
HALF_PRECISION_DIFFERENCE_STEP = 6e-2

# --- Checks on a Jacobian's products ---

# Samples are independent if scaling them before and after a product agrees to this many times the
# precision. Each side rounds many times on its way through f.
COUPLING_IN_PRECISIONS = 64
# The samples' scales are spread over plus and minus this: all distinct, and none so large that
# its rounding would hide another's coupling.
COUPLING_SCALE = 2
# A route to J v is accepted if <u, J v> and <J^T u, v> agree to this many times the precision. It
# is loose because the two come from different kernels, and a wrong route is wrong by far more.
TRANSPOSE_IN_PRECISIONS = 1e3
# Neither check allows a relative gap above this, or in half precision it could not fail.
LARGEST_RELATIVE_GAP = 0.1

# --- Samples of unequal size ---

# Samples are padded to the largest, unless that takes more than this many times the state's size
PADDING_FACTOR = 4
# plus this many elements. Padding of a few megabytes is cheap, whatever its share.
FREE_PADDING = 2**20

# --- Norms and inner products ---

# From this many elements on, a float64 copy costs more than a sum in float32 and a check of it.
COSTLY_WIDENING = 2**16
# Squares are summed in blocks of this many, whose rounding stays within an eps or two.
NORM_BLOCK = 1024
# Products below 1e-38 underflow. A billion of them are less than an eps of a sum above this.
SMALLEST_FLOAT32_SUM = 1e-22

# --- Sums over edges ---

# Messages of up to this many elements stay in cache, where gather and scatter cost less than
# sorting the edges and entering a custom Function.
CACHED_MESSAGE_ELEMENTS = 2**17

# --- oneDNN's kernels ---

# The fewest elements for its tanh, which has two copies and a fixed cost to make up for.
LEAST_ONEDNN_TANH = 2**14
# The fewest multiplications for its Linear map, for the same reason,
LEAST_ONEDNN_PRODUCT = 2**21
# and for the convolution that stands in for it under autograd, which takes longer to set up.
LEAST_CONVOLVED_PRODUCT = 2**23
# A convolution also copies its weight, so it needs this many rows for each of the weight's.
LEAST_CONVOLVED_ROWS = 4
# The significant bits of the row counts that it gets, so a matrix is padded by a 16th at most. It
# keeps half a megabyte of code for each count, and batches of graphs all differ in theirs.
ROW_COUNT_BITS = 5
# A weight's gradient is summed over this many rows at a time, which stay in the cache. With a power
# of two, they would evict each other.
CONVOLVED_LINE = 500

# --- A point that is built with no solver argument ---

# The relative residual at which a solve stops. It is 100 times below an audit's limit, and low
# enough for the gradient through the steps to have converged too.
DEFAULT_TOL = 1e-5
# The most steps. A new point needs about 20, and stops there; the rest is for what training does.
# At alpha 0.5, a real eigenvalue of 0.93 still gets within an audit's limit.
DEFAULT_MAX_ITER = 200
# The gain that a LayerNorm starts with, and so the size of the state that the branches read.
NORM_GAIN = 0.2
# The factor on the encoder's first weights. It makes up for NORM_GAIN in the next point's input.
STIMULUS_GAIN = 4.0
# The factor on the branches' first weights. Graph attention is drawn with a radius of about 1.
BRANCH_GAIN = 0.25
