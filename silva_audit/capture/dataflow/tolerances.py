"""The thresholds of discovery, each with its reason."""

# --- Structure ---

# Two rounds cannot show that a step repeats: the second is the first to read the first's result.
FEWEST_ROUNDS = 3
# A loop may begin with other steps, as in a warm-up, if this share of its rounds take its last one.
STEADY_SHARE = 0.5
# The most rounds that together may make one step, as the two colours of a Gauss-Seidel sweep do.
LONGEST_PERIOD = 4
# The most rounds that a step may reach back. Solvers that reach further are taken by their closure.
LONGEST_LAG = 8
# A loop's rounds begin with an operation that recurs over at least this share of the loop.
HEADER_SPAN = 1 / 3
# Rounds have their own weights if at least this share of what each reads is new. One shared norm
# or bias table does not tie a stack, and a step embedding does not untie a loop.
UNTIED_SHARE = 0.5
# A feature pyramid has at most this many levels; a longer loop is audited.
TALLEST_PYRAMID = 8
# A round that is written out after its loop is sought among this many times a round's operations,
# which leaves room for logging in between.
PEELED_REACH = 4
# Horner's rule and a power take at most this many operations a step. Without weights, a step that
# is written out again and again must have more to be taken for a solver's.
LONGEST_POLYNOMIAL_STEP = 2
# Passes that try to capture the loops. The first may differ from its survey by a cache.
MOST_CAPTURES = 2
# Surveys kept for later passes: both modes, for a whole batch and for its worst rows.
KEPT_SURVEYS = 4
# A wrong guess costs about what a right one saves, so guessing ends once this many more were wrong.
WRONG_GUESSES = 2
# The latest writes into one tensor that are remembered apart, as the slots of a history are.
REMEMBERED_PIECES = LONGEST_LAG + 1

# --- Numbers ---

# Below this, the squares in a float64 norm may underflow, so the entries are scaled first.
SMALLEST_PLAIN_NORM = 1e-140
# A replay or a callable must repeat a round to this relative gap, or this many eps if that is more.
# Most do so bit for bit, but a GPU's sums have no fixed order. Changing steps were off by 0.8.
REPEAT_GAP = 1e-5
REPEAT_EPS = 8
# A replay is compared with this many first rounds, with each power of two, and with the last two.
CHECKED_ROUNDS = 4
# A step obeys a solver's law if it is off by at most this share of itself, beyond rounding,
LAW_GAP = 1e-3
# which is this many eps of the iterates.
LAW_EPS = 4
# A damping below this would be hard to tell from rounding.
SMALLEST_ALPHA = 1e-4
# Most callables obey no law. A step of this many entries is first tried on this share of them,
# which leaves a sample more entries than SPAN_STEPS.
LARGE_STEP = 2**15
FIRST_LOOK = 1 / 16
# An accelerated step is within this share of the span of the earlier residuals. It is tested for
# this many steps, and only while a step is this many times its rounding.
SPAN_GAP = 1e-2
SPAN_STEPS = 8
SPAN_ABOVE_ROUNDING = 1e3
# A solver is at rest away from a callable's fixed point if the residual is this many times its last
# step, and this share of the state.
RESTING_STEPS = 30
RESTING_SHARE = 1e-2
# The most callables in a loop that are tried as its f, outermost first.
MOST_CALLEES = 12
# A divisor that shrinks by this factor along a solve tends to 0 / 0, where the step has no J.
VANISHING_DIVISOR = 1e-4
# A power iteration has settled once a step is this share of its state: the default `max-residual`.
SETTLED_STEP = 1e-3
# It gets this many more steps. After k, a step is at most 1 / (e k) if it converges at any rate.
SETTLING_STEPS = 500

# --- Floats that leave torch ---

# Whole numbers up to this are taken for lengths or counts. Any float that is large enough is whole.
LARGEST_COUNT = 2**15
# Others are scaled by each of these. A solver that refuses extremes takes the first two, and the
# rest cross any usual threshold and reverse an order.
EXPORT_FACTORS = (1.0, 0.3, 1e6, -1e6, 1e-6)
# Each entry also grows by up to this share, for the sake of work that ignores their scale.
EXPORT_JITTER = 0.5
# A number is a formula's if it is this near, which allows for rounding and a divisor's epsilon.
SAME_FLOAT = 1e-4
# Lists are compared entry by entry up to this length, since the work grows with its square.
LONGEST_LIST = 1024
# Other floats may keep a loop from stopping. A pass is ended after this many times its usual
# operations, and this many more.
LONGEST_TRIAL = 2
SPARE_OPERATIONS = 1000

# --- Screening a loop's many runs ---

# The relative error of a run's radius and distance. A bar that straddles 1 is refined further.
SCREENING_RTOL = 3e-2
# The radius's under a `max-radius` below 1, near which no bar is refined: that of a point's own.
STRICT_SCREENING_RTOL = 1e-3
# The most Jacobian products for a run's distance.
SCREENING_STEPS = 100
# The damping at which an accelerated solver's runs are compared.
SLIGHT_DAMPING = 0.1
# `far-from-equilibrium` allows a distance of this many times `max-residual`.
DISTANCE_PER_RESIDUAL = 10
# Above this residual, Newton's step says nothing of the distance, and the residual is enough.
FAR_BEYOND_ANY_LIMIT = 0.1
# Residuals below this differ mostly by rounding.
CONVERGED_SEVERITY = 1e-5
# A run that cannot be screened goes before all that pass at the default `max-residual`.
UNMEASURED_SEVERITY = 1e-3

# A value that a loop rewrites is on its way if it gets this share as far as its steps would in a
# line. Rounding gets half as far, and a random walk 0.7.
REWRITE_STRAIGHTNESS = 0.85
# To compare two runs of a loop, each state is kept as this many sums. A prime mixes all its axes.
FOLDED_ENTRIES = 4093
