"""The depths and tolerances that are tried, and what counts as the same answers."""

# A loop this shallow is tried at every depth. A deeper one is tried at two depths an octave, which
# are the same in every batch, whatever depth its own solve had.
EVERY_DEPTH_UP_TO = 16
# The multiples of the model's own depth that are tried beyond it.
DEEPER = (1.5, 2, 3, 4)
# Each depth reruns all the later solves. So of a long chain of solves, only this many last ones
# get every depth, and the others the first and the whole multiples of their own.
FULL_CURVES = 8
# Below this damped radius, plain iteration that has come to rest stays there: what is left of its
# way is about as long as its last six steps.
RESTING_RADIUS = 0.9
# The stopping tolerances that are tried, loosest first. Tighter ones seldom save a step.
STOPPING_TOLERANCES = (1e-1, 3e-2, 1e-2, 1e-3, 1e-4)
# The answers are kept if this share of the predictions is: one in a hundred may be a near-tie.
KEPT_AGREEMENT = 0.99
# A position's values are still arriving if they grow this many times when the solve is finished.
ARRIVAL_GROWTH = 2.0
# The depth at which a curve is checked against the whole model. It is the cheapest at which a
# state that starts at zero has been fed back.
CHECKED_DEPTH = 2
# Two runs agree there if their outputs are as far from the model's own, to this share.
SAME_CHANGE = 1e-3
# So many of the model's attributes are tried as the source of a budget that is an argument.
MOST_BUDGET_SOURCES = 2

# --- Idle loops ---

# Results of f that differ by this share show feedback, and no further call is spent to confirm it.
# It is the limit of `idle-loop`.
PLAIN_FEEDBACK = 1e-3
# Undoing a smaller damping than this would magnify float32's rounding up to that share.
LEAST_DAMPING = 1e-3
# The samples stay apart if a step changes their spread by less than this share. Only a contraction
# by 0.997 or slower forgets its start as slowly.
LASTING_SPREAD = 3e-3
