"""The solvers' tolerances and budgets, each with its reason. A user's own are in `SolverConfig`.

eps is the machine epsilon of the state's dtype, and r is the residual f(z) - z. Most values
are judgement: the reason gives their size, not their last digit.
"""

# --- Rounding (eps / 2, where it appears in the code, is the error of one rounding) ---

# The relative residual, in eps, below which a state may be unable to go: f rounds many times.
FLOOR_IN_EPS = 16
# The same in half precision, where 16 eps would be 12% (bfloat16) and accept almost any state.
HALF_PRECISION_FLOOR_IN_EPS = 2
# A sum of squares below this may have lost terms to float32 underflow, so float64 redoes it.
SMALLEST_SAFE_SQUARE = 1e-30
# Keeps a zero state's relative residual from being 0 / 0. It is near the least float64.
SMALLEST_SCALE = 1e-300

# --- Converged, or stalled at rounding ---

# The relative residual that the absolute stop mode asks for as well, unless `tol` is looser.
# Without it, a state smaller than `tol` would count as converged at its first step.
SMALL_STATE_TOLERANCE = 1e-4
# A state below this share of its start may be going to zero, which costs a call of f to check.
SHRUNK_SHARE = 1e-2
# It is going to zero if |f(0)| is below this share of |z0|. `relative_eps` overrides it.
ZERO_SHARE = 1e-8
# The steps without a new least residual after which a solve at its floor has stalled. One is too
# few, since the residual of an accelerated or rotating iteration does not fall at every step.
STALL_STEPS = 4

# --- How often the samples are told apart ---

# |f(z)| costs a second norm and changes slowly, so it is measured only once in this many steps.
SIZE_REFRESH_STEPS = 8
# The factor by which |f(z)| is allowed to have grown since then.
STALE_SIZE_MARGIN = 2
# A sample x times above its tolerance is next judged when the whole residual has fallen sqrt(x)
# times. x is capped, since that sample may converge much faster than the whole.
MAX_EXCESS = 1e4

# --- Leaving out the rows that have settled ---

# The loosest `tol` at which a layer does so unasked. A row that is left out stops at `tol`, where
# it would have gone on with the slowest, so at a looser one a stored model's outputs would move.
LOOSEST_RETIRING_TOL = 1e-5
# In a state of fewer elements, the time goes to calling the kernels, whatever the number of rows.
LEAST_RETIRING_STATE = 2**13
# Rows are left out when this share of them has settled, since gathering the rest costs a step,
RETIRING_SHARE = 0.25
# and when they have at least this many elements.
LEAST_RETIRED = 2**11
# The rows are told apart once in this many steps, as that costs a fifth of a step or more. The
# even steps are those that follow Anderson's mixing, when its residuals are lowest.
LOOKING_PERIOD = 2
# A solve that takes more than this many steps gains little in each,
LONG_SOLVE_STEPS = 32
# so from then on they are told apart once in this many.
LONG_LOOKING_PERIOD = 4
# A row has settled at this share of its tolerance. Kernels round differently for another number of
# rows, and it must still meet the tolerance when the whole state is judged.
RETIRING_MARGIN = 0.95
# The implicit gradient is solved apart for cohorts of rows, which end at these shares of the order
# in which they settled. The slowest cohort is small, as it needs the most steps.
COHORT_ENDS = (0.6, 0.9)
# The cohorts are trusted if the whole system's residual is within this factor of their own.
COHORT_RESIDUAL_FACTOR = 2

# --- Diverged, or only unfinished ---

# A state this many times its start plus its largest residual was built up by many steps. If r
# never fell, it looks small only beside that state, as for f(z) = z + 1.
RUNAWAY_GROWTH = 8
# A residual above this share of its peak counts as never having fallen.
UNFALLEN_SHARE = 0.5
# A non-finite residual that first grew this many times is an overflow, and not bad input.
OVERFLOW_GROWTH = 1e4
# When the budget ends, growth of both r and the state by this factor is divergence. It is large
# because a stable map that is far from normal can also grow for a while.
DIVERGENT_GROWTH = 1e3
# A steady drift is divergence too. It takes more than this many residuals to show one;
DRIFT_STEPS = 8
# the last must be at the peak, but for rounding;
DRIFT_PEAK_SHARE = 0.999
# and the state must have grown by this share of its steps laid end to end, as a cycle does not.
DRIFT_TRAVEL_SHARE = 0.5

# --- Anderson and Broyden ---

# Outside these residual norms the algebra is done in float64. It multiplies residuals, which have
# many decades yet to fall, and float32 ends near 1e-38 and 1e38.
SMALLEST_FLOAT32_RESIDUAL = 1e-8
LARGEST_FLOAT32_RESIDUAL = 1e12
# Anderson's least relative ridge, in eps. A smaller one is lost in the Gram matrix's rounding.
LEAST_RIDGE_IN_EPS = 16
# Anderson's least absolute ridge, in the dtype's smallest normal numbers. It keeps the Gram
# matrix of a zero state invertible, and its pivots clear of underflow.
LEAST_RIDGE_IN_TINY = 1e4
# torch's batched product leaves BLAS for a plain loop when a sample has fewer multiplications.
LEAST_BLAS_PRODUCT = 400
# From this many samples on, that loop takes longer than a call for each of Anderson's differences.
MANY_SAMPLES = 64
# Broyden fades out an update when the cosine of s and H y is below about this. The update divides
# by that cosine, and would throw the sample far away.
LEAST_SECANT_COSINE = 0.02

# --- Pooled ---

# The steps after which the shared map is first fitted: by then the fast directions have died out.
FIRST_POOLED_FIT = 4
# The ridge of that fit, for differences of length 1. Samples differ, so a direction that few
# differences span gets only part of its correction. Five times less overshot on trained layers.
POOLED_RIDGE = 0.1
# The most differences in a fit, whose cost grows with their cube.
MOST_POOLED_DIFFERENCES = 256
# A difference of this many eps of a typical state counts half, as much of it is rounding.
POOLED_NOISE_IN_EPS = 8

# --- Gradients ---

# An unrolled gradient converges only as far as the residual fell. If a converged solve kept this
# share of its first residual, it started warm and gets the implicit gradient.
WARM_START_SHARE = 1e-4
# So does one that converged within this many iterations: that is too few terms of the series.
WARM_START_ITERATIONS = 3
# The adjoint system has the forward one's spectrum and often a tighter tolerance, so its default
# budget is at least this many times `max_iter`.
BACKWARD_BUDGET_FACTOR = 2
# The relative residual above which a backward solve warns. One that only just misses
# `backward_tol` would otherwise warn at every training step, about an error too small to matter.
NOTICEABLE_BACKWARD_RESIDUAL = 1e-3
