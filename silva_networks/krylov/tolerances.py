"""The tolerances and budgets of GMRES and the eigensolver, each with its reason.

eps is the machine epsilon, and "precision" the relative error of one product with the operator A.
The margins of the error bars are judgement, not theorems: `python -m benchmarks.coverage`
measures how often the bars that they give cover the truth.
"""

import torch

# --- Memory ---

# The default budget, in bytes, for a Krylov basis or a stack of dense Jacobians.
MEMORY = 512 * 2**20
# Work that passes over the same numbers many times takes this many at once, to stay in the cache.
CACHE_ELEMENTS = 2**17
# Matrices too wide for that are still squared this many at a time, so that they share a call.
LEAST_SQUARED_TOGETHER = 2
# A thick restart builds the kept vectors beside the basis, so a search needs this many bases.
BASIS_COPIES = 1.5
# Squaring needs this many matrices a sample: the matrix, its power, the next one, and headroom.
MATRIX_COPIES = 4
# Plain powers need this many vectors a sample, with the copies that a product makes.
POWER_COPIES = 4
# Padding small samples to the largest saves products. It is given up when it would take more than
# this share of the budget,
COSTLY_PADDING_SHARE = 1 / 8
# and a group then holds only the samples above this share of its width.
LEAST_WIDTH_SHARE = 1 / 4

# --- Arnoldi ---

# A new vector that orthogonalisation shrinks below this many eps of its length is only rounding:
# the Krylov space is invariant.
CLOSED_SPACE_IN_EPS = 2
# Just above that, a long dot product's rounding can be most of what a pass leaves, so one further
# pass is not always enough.
MOST_REORTHOGONALISATIONS = 3

# --- GMRES ---

# The resolvent's restart length. Each step's orthogonalisation costs as much as the basis is long.
RESTART_LENGTH = 50
# The shortest basis, whatever the memory budget: restarted GMRES stagnates with too few vectors.
LEAST_RESTART_LENGTH = 4
# The rounding of a recomputed residual, in eps of the vectors that are subtracted. No tolerance
# below it can be checked. Half precision gets 1, since the sums are done in float32.
RESIDUAL_NOISE_IN_EPS = 8
# Samples interact if a true residual exceeds this many times GMRES's own estimate of it,
ENTANGLED_FACTOR = 2
# plus this many times its rounding. Both are wide, as a false alarm costs a second solve.
ENTANGLED_NOISE_FACTOR = 100
# A cycle that leaves this share of the residual has stagnated, and the next would repeat it.
STAGNATION_SHARE = 0.999

# --- The accuracy that is asked for ---

# Three digits of a radius. One whose verdict needs more is refined further.
DEFAULT_RTOL = 1e-3
# Smaller radii are held to the same absolute error as this one. A relative error cannot be met at
# zero, and decides nothing there.
RADIUS_FLOOR = 0.05
# A bar is narrowed to this share of the distance to the limit, so that it lies clear of it.
LIMIT_DISTANCE_SHARE = 0.5
# A power is held to this share of what its root allows, so that no bar ends on the tolerance.
POWER_RTOL_SHARE = 0.98

# --- Coarse searches ---

# A sample of more elements than this may be searched coarsely, as its products are what takes time.
COARSE_WIDTH = 10_000
# Its bar is then this share of its distance to the limit, which leaves no verdict in doubt.
MARGIN_SHARE = 0.1
# Such a search can end after a few products, so a wrong pass is held to a far smaller chance than
# RISK_AT_LIMIT. A bar that is so far from the limit seldom needs another product for that.
COARSE_RISK_AT_LIMIT = 1e-6
# It runs on this power of an undamped map. That takes up to a third more products, and a ninth of
# the passes over the basis, which on a large state cost more than the products.
COARSE_DEGREE = 3
# Its basis length, the products between looks, and those after which a full search takes over.
COARSE_CAPACITY = 40
COARSE_STRIDE = 6
COARSE_PRODUCTS = 600

# --- Samples that are measured apart from their batch ---

# To run a map on some samples alone takes a few solves of those. That pays for a group of at most
# this share of the batch,
GROUP_SHARE = 1 / 2
# and for this share in the middle of a search, which may be about to end.
STRAGGLER_SHARE = 1 / 4

# --- The choice of method ---

# For one radius alone, Arnoldi runs on this power of the map. That takes a few more products, but
# a fifth of the orthogonalisation and far smaller eigenproblems. The next tables go by degree.
POWER_DEGREE = 5
# A power's Ritz vector counts as one of the map's if its residual is below this share of its value.
CONVERGED_RITZ_SHARE = 0.1
# Its rough eigenvalue must be within this share of a root of that value. The roots of a fifth power
# lie 1.18 times their size apart.
ROOT_MISMATCH = 0.3
# The width up to which forming the matrix is cheaper than searching it.
FORMED_WIDTH = {1: 160, POWER_DEGREE: 64}
# The basis length. A power spreads the outer eigenvalues apart, and so needs fewer vectors.
CAPACITY = {1: 32, POWER_DEGREE: 24}
# The Arnoldi steps between looks at the Ritz values, each of which solves an eigenproblem.
STRIDE = {1: 16, POWER_DEGREE: 4}
# The width up to which the matrix is formed after all, if the search does not settle. The dense
# eigenproblem's cost grows with its cube.
FALLBACK_WIDTH = 1024
# Such a search gets as many products as forming would take, but at least this many.
LEAST_PRODUCTS = 300
# A wider sample has no fallback, so it gets this many products,
WIDE_PRODUCTS = 2000
# and a basis this many times as long, which saves products.
WIDE_CAPACITY_FACTOR = 2
# The shortest basis, whatever the memory budget: a restart must keep two conjugate pairs.
LEAST_CAPACITY = 12
# The share of the basis that a restart keeps. The rest is room for new vectors.
KEPT_SHARE = 0.4
# The power of a radius below this many floors is close to rounding. If its search did not settle,
# the map itself is searched.
DROWNED_POWER_IN_FLOORS = 4
# So it is if rounding alone takes more than this share of the tolerance, which a power amplifies.
POWER_ROUNDING_SHARE = 0.25

# --- Error bars of a search (see ritz.py) ---

# The bound on the chance of an eigenvalue beyond the error bar. The inequality behind it is
# slack, so misses are far rarer than this.
RISK_AT_BAR = 0.03
# The same beyond the gauge's limit, when the estimate is below it. That miss is a wrong pass.
RISK_AT_LIMIT = 1e-3
# A limit that is far away or infinite is tested at this many times the estimate, plus 1.
FAR_LIMIT_FACTOR = 2
# A bar that holds is tried at these shares of its length, to report the shortest that holds.
NARROWER_BARS = torch.tensor([1, 1 / 4, 1 / 16], dtype=torch.float64, device="cpu")
# One that does not is sought on this falling ladder, from 16 to 1e-9 times (1 + the estimate).
WIDER_BARS = 2.0 ** -torch.arange(-4, 30, 0.5, dtype=torch.float64, device="cpu")
# Rounding moves H by this many times the precision of its longest column: once in the product,
# and once in the orthogonalisation.
HESSENBERG_NOISE_FACTOR = 2
# Keeps the logarithm of a subdiagonal entry finite for A = 0.
LEAST_SUBDIAGONAL = 1e-30
# No bar is asked to be shorter than the rounding of the float64 eigenproblem.
LEAST_TARGET = 1e-14
# A Ritz residual below this is that rounding too, and cannot be divided by.
LEAST_RITZ_RESIDUAL = 1e-13
# Stands for the infinite condition number of a defective Ritz value, so that 0 times it is 0.
DEFECTIVE_CONDITION = 1e30
# A Ritz vector's weight in the start is random, so only what exceeds this many times H's own
# condition number counts as non-normality that H does not show.
WEIGHT_SLACK = 4
# Above this condition number a Ritz value may be nearly defective. First order then overstates
# how far it moves, so that is found by trial.
STEEP_CONDITION = 100
# The margin on such a trial: H is less sensitive than the A that it was projected from.
PROJECTION_MARGIN = 3
# |A| is estimated from this many products with a random vector. The second starts from a
# direction that A has already stretched.
NORM_PROBES = 2
# The margin on the rounding that follows from that norm, which the probes can only underestimate.
NORM_MARGIN = 4

# --- The lower end of a bar, where disturbances travel (see drift.py) ---

# Drift is measured on the sum of this many outermost Ritz vectors.
OUTER_DIRECTIONS = 4
# Any search outlasts a journey along an axis that is shorter than this.
SHORTEST_JOURNEY = 8
# The logarithm of the weights' range along an axis. A product's rounding can be that of its largest
# entry, as an FFT's is, and even twice this leaves the smallest ones three digits.
TILT_RANGE = 4.0
# The most that it may be between neighbours, so that a parabola describes its effect.
STEEPEST_TILT = 0.25
# The margin on that parabola's depth. The true fall is twice as deep where a disturbance seldom
# moves, and never backwards.
DRIFT_MARGIN = 3

# --- The ceiling from plain powers (see powers.py) ---

# The radii that are tried, as shares of the limit. They fall from 1 - 1e-3, ever further apart.
CEILING_LEVELS = 1 - torch.logspace(-3, -0.01, 200, dtype=torch.float64, device="cpu")
# The bound on the chance of an eigenvalue beyond the ceiling, of which rounding takes a part.
CEILING_RISK = 1e-4
# The products between looks at how far the ceiling still falls.
CEILING_STRIDE = 100

# --- Error bars of a formed matrix (see dense.py) ---

# The random perturbations that are tried on an eigenvalue. Each costs an eigenproblem.
SENSITIVITY_TRIALS = 3
# The margin on the largest move that they cause, since so few can all fall short.
SENSITIVITY_MARGIN = 4
# The eigensolver's own backward error, in float64 eps: the least noise that a matrix can have.
EIGENSOLVER_NOISE_IN_EPS = 8
# At the power k the bracket is log(n c) / k wide, for a condition number c. k is chosen for this
# log c, which is c of about 12; worse samples go to the eigensolver.
LOG_CONDITION_ALLOWANCE = 2.5
# The lower bound is the best of this many last powers' traces. One trace can vanish by
# cancellation, as that of a conjugate pair does. At least as many squarings are done.
TRACED_POWERS = 4
# The condition number is the largest |A^k| / rho^k of this many last powers, as it oscillates.
CONDITION_POWERS = 3
# The most squarings. The power is then 1e12, and more would only add rounding.
MOST_SQUARINGS = 40
