"""The tolerances and budgets of the measurements, each with its reason.

They say what counts as noise, and how hard to look. The limits that a measured number is held to
are in `rules/tolerances.py`. Sizes are relative to the state unless a comment says otherwise.
"""

# --- Calls of f ---

# Two identical calls may differ by this much, since a GPU's sums have no fixed order.
REPEAT_NOISE = 1e-5
# After the solve, f must repeat its last call this closely. Fused kernels round differently.
SAME_MAP_GAP = 1e-4
# A module is blamed if its results differ by this much between two runs, about one float32 eps,
BLAME_FLOOR = 1e-7
# and by this many times more than its arguments do, which is beyond any usual layer's gain.
BLAME_GAIN = 30

# A probe's seed is mixed with this, or under a user's own seed of 0 its noise would be their data.
SEED_MASK = 0x5EED_CA75

# --- The audit's own solves ---

# The most iterations that one gets: enough for a radius of 0.986 to reach SOLVE_TOLERANCE.
SOLVE_BUDGET = 1000
# Its relative tolerance, a thousandth of the default `max-residual`.
SOLVE_TOLERANCE = 1e-6
# A solve gets its whole budget only if it makes headway in this many iterations,
TRIAL_ITERATIONS = 100
# which means that the least residual of their second half is below this share of the first's.
HEADWAY = 0.7
# Where the model's own solver cannot finish, Anderson tries, undamped and then well damped,
FINISHING_ALPHAS = (1.0, 0.3)
# with twice the default history, which copes with more slow modes.
FINISHING_HISTORY = 10
# The model's own solver is given up after this many stretches of TRIAL_ITERATIONS without headway.
# Its residual may rise for a while on the way to a stable point.
OWN_PATIENCE = 2
# A solve that stalls has arrived all the same if it is this many times below `max-residual`.
STALLED_BELOW_TARGET = 30
# An entry's rounding noise is its largest move over this many draws, each of which jitters the
# state by this many eps.
NOISE_DRAWS = 2
JITTER_EPS = 4
# Each draw leaves about one entry in six unmoved by chance. So while no more than this share of the
# entries seem to travel, further draws are made, up to this many in all.
UNMOVED_SHARE = 0.01
MOST_NOISE_DRAWS = 12
# A finished solve is followed in windows of this many steps, a multiple of the periods 2 and 3,
REST_WINDOW = 6
# while some entry moves by this share of its size or of the way so far, and by this many times its
# noise,
REST_SHARE = 1e-3
REST_ABOVE_NOISE = 10
# and while the residual stays within this factor of where it was.
REST_GROWTH = 4
# The steps that measurements share stay in this share of `memory-mib`. Two batches hold some.
KEPT_STEPS_SHARE = 0.5
# A half-precision f, evaluated in float32, must agree with itself to this many of its eps.
WIDENED_GAP_EPS = 16

# --- Residual curves ---

# The most curves that a point keeps, and the most numbers in one batch's, to keep reports small.
MOST_CURVES = 256
MOST_CURVE_VALUES = 50_000
# However long the solve, this many curves are kept, so that the plot can show a spread.
FEWEST_CURVES = 8
# The solver's last residual stands for the returned state's if they agree to this share.
SAME_RESIDUAL = 1e-2
# The observed rate is the mean over this many steps, a multiple of the usual periods 2 and 3,
RATE_WINDOW = 6
# among those whose residual is this many times the rounding floor, so that it is not noise.
RATE_ABOVE_FLOOR = 8
# Steps are extrapolated from the radius only below this residual, where f is nearly linear,
EXTRAPOLATION_REACH = 0.5
# and only if the residual falls at least at this share of the pace that the radius promises.
EXTRAPOLATION_PACE = 0.25
# The most steps for which a marked loop of unknown length is replayed.
REPLAY_STEPS = 300

# --- Autodiff against central differences ---

# Random cotangents for each direction. With several, a wrong derivative cannot hide by chance.
COTANGENTS = 4
# The check is made this many steps away from the state, which often lies exactly on a kink.
KINK_CLEARANCE = 4
# A second step size differs by this factor. A true fault is the same at both, and curvature is not.
STEP_RATIO = 8
# The allowance for a gap: this many times the second difference and the rounding,
ALLOWED_BENDS = 4
# this share of |J v|, and this share of |v|. Healthy gaps are below 1e-4, and faults above 4e-2.
ALLOWED_SLOPE_SHARE = 2e-3
ALLOWED_STEP_SHARE = 3e-4
# A gap that shrinks by this factor at some other step size was curvature or rounding.
FADING_GAP = 3
# A module is blamed if the error of its results' derivative is above this floor plus this many
# times that of its arguments'.
DERIVATIVE_BLAME_FLOOR = 0.01
DERIVATIVE_BLAME_GAIN = 3

# --- Secants in place of J v ---

# Their error as a share of |v|, most of which comes from the kinks that a step crosses.
SECANT_PRECISION = 0.03
# They are given up at a gap of five times that, which so small an error does not reach by chance,
SECANT_GAP = 0.15
# or at this share of the gap between the radius and 1, as a distance is inverse to that gap.
SECANT_MARGIN_SHARE = 0.5
# No entry moves by more than this many steps, however few entries the direction has.
SECANT_PEAK = 10

# --- Spectra ---

# The precision of a radius that only guides a search or a hint, or that `watch` takes.
ROUGH_RADIUS_RTOL = 1e-2
# How many eigenvalues of each sample in the report's table are kept for the plot.
PLOTTED_EIGENVALUES = 12
# A Ritz value with a larger residual would be drawn visibly in the wrong place.
PLOTTED_RITZ_RESIDUAL = 1e-2
# Sign vectors for the Frobenius norm. Its standard error is then at most 18%, and mostly far less.
NORM_PROBES = 16
# Large samples get them this many at a time, until the standard error is this share of the norm.
FEWEST_NORM_PROBES = 4
NORM_RTOL = 1e-2

# --- Samples apart from their batch ---

# A state of fewer entries than this is not taken apart: a pass would cost more than it saves.
LEAST_TAKEN_APART = 2**16
# Alone, f and a product with J must be what they were in the batch, to this many eps.
APART_GAP_EPS = 64

# --- Distance to the fixed point ---

# Newton's estimate is of first order, so it is taken only up to this residual.
DISTANCE_REACH = 0.05
# GMRES solves to this relative residual, or to this share of the gap between the radius and 1,
# since what it leaves could all lie along the slowest mode,
DISTANCE_RTOL = 1e-2
DISTANCE_MARGIN_SHARE = 0.05
# but not below this many times the precision of a Jacobian product.
DISTANCE_ABOVE_PRECISION = 10
# Its most products, and the relative residual up to which its answer still counts.
DISTANCE_PRODUCTS = 500
DISTANCE_ACCEPTED = 0.1
# Secants get this many products, after which exact ones start over. So they do for a converged
# sample that seems further than this many `max-residual`, a fifth of the way to the rule's limit.
DISTANCE_SECANTS = 30
ROUGH_DISTANCE_IN_TARGETS = 2
# Samples are grouped so that each has room for a basis of 20 float32 vectors.
DISTANCE_BYTES_PER_ELEMENT = 20 * 4

# --- The distance of a sample's pieces ---

# Within this of a radius of 1, the finishing solve may stop short, and Newton's step is added.
SLOW_MARGIN = 0.02
# A part or an entry of the fixed point is told from zero if it is this many times its rounding
# noise, and this many times its last step, which covers a decay to zero at a rate of 0.996.
KNOWN_ABOVE_NOISE = 100
KNOWN_ABOVE_RESIDUAL = 300
# A position counts as no smaller than this share of a typical one, or this share of the largest.
SHARE_OF_TYPICAL = 0.1
SHARE_OF_LARGEST = 0.01
# A part this many times larger than its variation is mostly offset, and only the variation counts.
OFFSET_FACTOR = 5
# The samples whose worst piece is named, and the share of the worst distance that a likelier name
# must show.
MOST_LAGGARDS = 8
NAMED_SHARE = 0.5
# An entry this far from the fixed point is unfinished, and outputs that move less are not listed.
UNFINISHED_ENTRY = 1e-2
# Under a tighter `max-residual`, it is this many times that.
UNFINISHED_IN_TARGETS = 10
# A half-precision loop is at its floor once this many steps bring no sample nearer.
FLOOR_WINDOW = 20

# --- Families of fixed points ---

# A family is sought where the largest real part is this near 1. On a curved family it is off by
# about as much as the state is from its fixed point.
NEAR_ONE = 2e-3
# The directions that are sought one by one, each by a few linear solves: this many at first,
FEW_SYMMETRIES = 4
# and up to this many if the rows of I - J span too much to be held instead.
MOST_SYMMETRIES = 128
# The most of those rows that are taken, and the bytes that a number of them needs in the SVD.
MOST_SKETCHED_ROWS = 1024
SKETCH_BYTES = 24
# The tolerance of those solves, and their most products.
NEUTRAL_RTOL = 1e-4
NEUTRAL_PRODUCTS = 300
# The shift of inverse iteration, and its most passes. Each leaves a tenth of a mode at 0.99.
NEUTRAL_SHIFT = 1e-3
NEUTRAL_PASSES = 6
# Its eigenvalue must be 1 to this many eps: 2e-6 in float32, a fifth of the way to 0.99999.
NEUTRAL_GAP_EPS = 16
# |J v - v| may be this many times more, since it also holds the error of the vector.
NEUTRAL_SLACK = 100
# A state this many times its start and its first step has run away, and is on no family.
FAMILY_REACH = 100
# The steps along a family, as shares of a typical entry. The long one shows any curvature.
LONG_FAMILY_STEP = 0.3
SHORT_FAMILY_STEP = 0.03
# A residual along the family is a drift if it is this many times what rounding explains.
DRIFT_ABOVE_ROUNDING = 3
# Rounding is read from this many second differences of f, over this share of a typical entry.
DRIFT_DRAWS = 4
DRIFT_JITTER = 1e-4

# --- Kinks and jumps ---

# A disturbance is followed for this many steps, or until it has shrunk to this share.
KINK_STEPS = 40
KINK_DIED_OUT = 1e-3
# The three disturbances take about this many calls of f in all. Samples are taken apart from their
# batch if a pass and those calls on their rows take at most this share of the work.
KINK_CALLS = 40
KINK_APART_SHARE = 1 / 2
# Growth through f counts as J's own if it is within this share of it, times alpha.
KINK_MARGIN = 0.01
# A second difference counts as a bend only above this many eps of |f(z)|.
KINK_ABOVE_ROUNDING = 8
# Jumps are sought this far from the state, ten times the default `max-residual`,
# on this many lines.
JUMP_REACH = 1e-2
JUMP_LINES = 2
# The halvings of each line. They leave a kink's second difference at 1e-5, below SMALLEST_JUMP.
JUMP_HALVINGS = 11
# A line is left early where f is straight to this share of the least jump that is reported,
STRAIGHT_SHARE = 1 / 4
# also at this share of an interval. It is the golden section, which even stairs cannot keep to.
OFF_GRID = 0.382
# The least jump that is reported, and the same in eps for half precision.
SMALLEST_JUMP = 1e-4
SMALLEST_JUMP_EPS = 30

# --- Hazards ---

# Calls to compare when f draws random numbers, since stochastic depth may seldom show.
RANDOM_DRAWS = 100
# Calls over which a buffer is followed. A slow power iteration outlasts them; see TURNING_LENGTH.
SETTLING_CALLS = 30
# A buffer has settled if its last change is below this share of its size, which is rounding.
SETTLED_CHANGE = 1e-6
# Or its pace falls to this share over those calls,
SETTLED_PACE = 0.5
# or to this one if it keeps a change of its scale, since steps of 1/k also halve, and never end.
SETTLED_PACE_UNFORGOTTEN = 0.1
# That change of scale, which is well above the rounding of bfloat16.
ENLARGEMENT = 0.25
# A tensor that ends below this share of its size has been wiped out, and has not settled.
VANISHED = 1e-6
# Repeating a projection, such as one by an SVD, moves a weight by up to this share or these eps,
JITTER = 3e-4
JITTER_EPS = 4
# but in no one direction: it gets less than this share as far as its steps would in a line,
CREEP_STRAIGHTNESS = 0.7
# or less far than these eps of its largest entry. Steps of one last digit go twice as far.
CREEP_EPS = 8
# A state this many times as large as a pushed one should set a new running maximum.
LARGER_STATE = 100
# A counter is run ahead by this many calls of f, which is a few thousand steps of training.
DISTANT_CALLS = 1_000_000
# A loop has only taken steps of f if it ends this near to one of those states, relatively.
ON_THE_PATH = 1e-4
# What a loop leaves in the model matters if it moves the next f by more than this, on a CPU.
CARRIED_OVER = 2e-6
# Up to this many such values are tried one by one, which takes a pass each.
MOST_BLAMED_ALONE = 6
# Training that tosses a coin is tried with this many further seeds, on two rows.
COIN_TOSSES = 8
# While it settles, a residual may be this many times the move of f in one call.
SETTLING_RESIDUAL = 10
# One that turns, as a power iteration's does, keeps its length to this share,
TURNING_LENGTH = 0.05
# changes its pace by at least this share, as a counter never does,
TURNING_PACE = 1e-3
# and moves by less than this share of its length in a call.
TURNING_CHANGE = 0.1
# Meanwhile its estimate of the norm, and what is scaled by that, may change by this share.
ESTIMATE_CHANGE = 0.25

# --- Coupling before the solve ---

# f must move by this many times the error of the earlier points' solves and rounding,
COUPLING_ABOVE_ERROR = 10
# and by this much more, since kernels may round otherwise for other rows.
COUPLING_FLOOR = 1e-4

# --- Restarts ---

# Their tolerance and budget. They need only tell fixed points apart.
RESTART_TOLERANCE = 1e-5
RESTART_BUDGET = 500
# A restart has arrived if its residual is within this many tolerances.
RESTART_SLACK = 10
# Fixed points are distinct if this far apart, beyond this many times their own estimated error.
DISTINCT_DISTANCE = 0.03
DISTINCT_ABOVE_ERROR = 3
# That error is the residual over the gap between the radius and 1, taken as at least this.
SMALLEST_MARGIN = 1e-6
# Once a large sample's restart is about this near to its end, an entry within this share of the
# model's own is put back. Together they are less than DISTINCT_DISTANCE.
NEARLY_CONVERGED = 5e-3
RETURNED_ENTRY = 0.02
# Ever fewer entries are then left, so this many steps do if it is heading there, at any radius.
RETURNING_STEPS = 8
# A restart that ends below this share of its start has reached a fixed point at zero.
VANISHED_SHARE = 1e-3

# --- Transient growth ---

# The precision of the squared singular value, so 1% for the value itself.
SINGULAR_VALUE_RTOL = 2e-2
# The same for a large sample, or as a share of 1 if that is more. No rule judges the value, and its
# bar decides whether to search on.
COARSE_SINGULAR_VALUE_RTOL = 0.1
# The longest power of the iteration that is tried.
LONGEST_POWER = 256
# The search ends once the norms have fallen this many times running.
GROWTH_FALLS = 3
# The first norm is a rough estimate from below, so the search goes on from this much.
FIRST_NORM_SLACK = 0.9

# --- Outputs and gradients ---

# The exact gradient's relative tolerance, far below any mismatch that matters.
ADJOINT_RTOL = 1e-4
# An unrolled gradient keeps about this many copies of the state for each iteration,
UNROLLED_COPIES = 4
# of which there are taken to be this many if that is unknown.
UNROLLED_ITERATIONS = 50
# It may take this many times `memory-mib`.
UNROLLED_MEMORY_FACTOR = 2
# A tensor in the autograd graph is the state if it is within this many steps of the solver,
ATTACHED_STEPS = 10
# and this share of its size, or else within this many eps of it.
ATTACHED_SHARE = 0.05
ATTACHED_EPS = 8
# The norms of two such tensors may differ by this share more, since a long sum is not exact.
ATTACHED_NORM_ERROR = 1e-2

# --- The proved bound ---

# The largest slopes of GELU and SiLU, rounded up.
GELU_SLOPE = 1.1290
SILU_SLOPE = 1.0999
# A wider matrix gets no bound, since its SVD would take longer than the audit.
WIDEST_BOUNDED_MATRIX = 2048

# --- The search for solver settings ---

# Eigenvalues guide the damping if their Ritz residual is below this,
# from at most this many samples.
GUIDING_RITZ_RESIDUAL = 0.1
GUIDING_SAMPLES = 64
# The factors by which the state's feedback is scaled down, and the iterations that each gets.
FEEDBACK_SCALES = (0.9, 0.7, 0.5, 0.3, 0.15, 0.05, 0.01)
SCALED_BUDGET = 300

# --- Long chains of solves ---

# Up to this many solves, each other state of a point gets a pass of its own.
SHORT_CHAIN = 8
# In a longer chain, the outputs stay if none moves by more than this many rounding floors. The
# roundings of all later layers add up.
UNMOVED_IN_FLOORS = 4
# Its batch is repeated at most this often in one pass, and to at most this many entries in any
# input, state or output. Beyond that, Python's overhead is too small a part to be worth sharing.
MOST_COPIES = 32
LARGEST_STACK = 2**17
# A stacked output is held to a pass of its own if it moves this many times as far as any that was.
UNCONFIRMED_GROWTH = 3
