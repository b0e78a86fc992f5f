"""The tolerances and budgets of a repair, each with its reason."""

# --- The data ---

# One sample in this many is held out. Fewer would make a point of accuracy one or two samples.
HELD_OUT_ONE_IN = 5
# With fewer held out than this, one changed prediction is more than a point, and fails the repair.
STEADY_HELD_OUT = 100
# The largest share of the samples that is held out to get that many.
LARGEST_HELD_OUT_SHARE = 1 / 3
# More samples than this would each be seen only a few times, and make every check slower.
MOST_SAMPLES = 3840
# The same holds for batches of real samples.
MOST_BATCHES = 48
# The elements in the states of a batch of fine-tuning. Up to about this many, a step's time goes on
# Python, and further samples are free.
BATCH_STATE_SIZE = 12_288
# The most samples in such a batch, and the fewest that keep its gradient steady.
LARGEST_BATCH = 256
SMALLEST_BATCH = 16
# The batches of blends in a round. With fewer, f learns to converge on them alone. Each costs a
# recorded pass.
BLENDS = 32
# The batches of blends that are never trained on, and show whether the margin is wide enough.
TRIAL_BLENDS = 6
# The largest share of another row in a blend. At a half, it lies midway between two samples.
LARGEST_BLEND = 0.5
# The largest share of the difference of two rows. It leads beyond the samples, along the data.
LARGEST_DIFFERENCE = 0.7
# The noise in a blend, relative to the standard deviation of each feature.
BLEND_NOISE = 0.25
# The largest share of a row's tokens that are swapped. With more, few blends make sense.
LARGEST_SWAP = 0.25
# The most samples in a batch that is only checked. Recording a pass costs the same for any size.
CHECKED_BATCH = 512
# The altered copies of a single sample that are checked between rounds.
CHECKED_COPIES = 4
# How much they are altered, relative to a blend. Whole blends of nodes no longer fit their edges.
COPY_STRENGTH = 0.2
# The rows on which a model is tried, to see whether its rows are separate samples.
TRIAL_ROWS = 7
# The worst batches of the training samples, on which advice is sought and radii are measured. The
# residuals of all the others are still checked.
AUDITED_BATCHES = 1

# --- What fine-tuning aims at ---

# The residual that is aimed at, relative to the limit. The rest is room for samples that were never
# seen, and for tokens or nodes that lag behind their sample.
AIMED_SHARE = 0.2
# The bound on the penalty. One blend in 65 at the limit would use it up. Real samples are easier.
ALLOWED_PENALTY = 0.04
# How much lower the two are after a round that left too small a margin. The bound falls the more,
# as it presses on the slowest samples alone.
AIM_TIGHTENING = 1.5
BOUND_TIGHTENING = 4.0
# A round is the last only if the worst training sample is this far below the limit.
SAFE_SHARE = 0.5
# The same for the distance to the fixed point. It is measured on few samples, and varies widely.
SAFE_DISTANCE = 0.25
# Up to this many steps must all serve. Of any further ones, half are kept to spare.
WHOLE_BUDGET_STEPS = 12
# The most steps that are unrolled. A transition that needs more has a radius too near 1.
MOST_UNROLLED_STEPS = 100
# The budget of a marked loop that states none, and whose steps could not be counted.
ASSUMED_BUDGET = 24
# The damping of the plain steps that stand in for an accelerated solver. Such a solver copes with
# negative eigenvalues down to about -2, and this asks no more of f.
ACCELERATED_DAMPING = 0.7

# --- The optimiser ---

# One round's steps of Adam, and the default number of rounds.
ROUND_STEPS = 300
ROUNDS = 3
# An interrupted round repeats at most this many steps. Keeping its state copies the optimiser's.
STEPS_BETWEEN_SAVES = 10
# The share of a round over which the bound on the penalty comes down. The rest restores answers.
APPROACH_SHARE = 0.4
# The penalty's first weight, and its range. The floor keeps pressing on rare slow samples. Above
# the ceiling the answers count for nothing, and no model has converged the sooner for it.
FIRST_WEIGHT = 0.02
SMALLEST_WEIGHT = 0.002
LARGEST_WEIGHT = 3.0
# The weight's growth over a whole round with the penalty at twice its bound, and the largest excess
# that counts, so that one wild sample does not decide it.
WEIGHT_GROWTH = 100.0
LARGEST_EXCESS = 2.0
# The weight of the outputs' relative change. It guards what the divergence of the answers does not
# see: other outputs, and a shift of all the scores, which matters if they are in fact values.
OUTPUT_WEIGHT = 0.3
# Adam's step, relative to the typical entry of each parameter: at first, and at most. Attention
# layers lose their answers above 0.02, and a dense layer with few steps needs 0.06 to converge.
FIRST_RATE = 0.008
LARGEST_RATE = 0.08
# Its growth over a whole round of lagging, and its fall from one round to the next.
RATE_GROWTH = 10_000.0
RATE_FALL = 1.5
# The typical entry of a parameter that is nearly zero, such as a bias, relative to the others'.
SMALLEST_SCALE = 0.5
# The steps over which the learning rate grows, while Adam learns the gradient's scale.
WARM_UP_STEPS = 15
# Gradients through an unstable iteration vary by orders of magnitude, and one large gradient
# would silence Adam for hundreds of steps.
LARGEST_GRADIENT = 1.0

# --- Whether the answers held ---

# The default loss that is accepted: a point of accuracy, or of the variance of other answers.
ALLOWED_LOSS = 0.01
# Without labels, the least that a changed prediction is taken to cost, on average. A half-trained
# model's probabilities are nearly even, and by them alone every change would be free.
LEAST_COST_OF_A_CHANGE = 0.25
# Fine-tuning needs this many held-out samples. With fewer, a loss of ten points may well go unseen.
FEWEST_HELD_OUT = 20
# A round is the last if the training samples lose this share of it. Unseen ones lose more.
SAFE_LOSS_SHARE = 0.25
