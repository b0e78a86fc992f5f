"""The limits of the rules that are not settings, each with its reason."""

# --- far-from-equilibrium and output-drift ---

# The distance to the fixed point, and the change of the outputs, may be this many times the limit
# of the residual. That is what a radius of 0.9 makes of a residual at its limit.
DISTANCE_FACTOR = 10
# The worst of a sample's tokens, nodes, pixels or parts may be this many times further still. In
# healthy solves it is up to about three times as far as the sample as a whole.
LOCAL_FACTOR = 3
# In half precision, a state may be this many times as far as rounding forces it to be,
FLOOR_FACTOR = 2
# but no further than this, which is about eight roundings of bfloat16.
LARGEST_EXCUSED_DISTANCE = 0.06

# --- path-dependent ---

# The outputs move along a family of fixed points if by this share of the step along it.
FAMILY_CHANGE = 0.01

# --- near-critical ---

# The least margin (1 - damped radius) / alpha. Below it, the implicit gradient amplifies errors
# over 40 times, and plain iteration needs over 90 steps for each digit.
CRITICAL_MARGIN = 0.025
# Below this wider margin, plain iteration must also be able to finish within its own budget.
BUDGET_MARGIN = 0.1
# A search narrows a bar to this share of the distance to 1 where it can. The middle of a wider bar
# says too little, so its upper end is judged.
WIDE_BAR_SHARE = 0.5

# --- gradient-mismatch ---

# The least cosine with the exact gradient, about 26 degrees, and the largest ratio of their sizes.
# A cosine alone misses a gradient of the right direction and a thirtieth of the size.
LEAST_COSINE = 0.9
LARGEST_SIZE_RATIO = 2.0

# --- transient-growth ---

# A perturbation may grow this many times, which costs one digit, before it decays.
LARGEST_GROWTH = 10.0

# --- unreachable-tolerance ---

# A tolerance this many times below the rounding floor misdescribes any solve.
UNREACHABLE_FACTOR = 100
# One within this many times of the floor may keep a solver idling on rounding noise.
IDLING_FACTOR = 8
# The tolerance to advise, in units of eps / 2: where `silva_networks` calls a solve stalled.
REACHABLE_FACTOR = 32
REACHABLE_FACTOR_IN_HALF = 4

# --- regression ---

# The worst residual may grow this many times, since where a solve lands varies with the batch.
RESIDUAL_FACTOR = 5
# The worst radius may rise, beyond its error bars, by this much or this share of its gap to 1.
RADIUS_RISE = 0.02
RADIUS_GAP_SHARE = 0.25
# The steps needed may grow by this factor, and by this many more, which covers short solves.
ITERATION_FACTOR = 1.5
ITERATION_SLACK = 2
