"""The budgets and margins of the search for advice, each with its reason."""

# A sound point still gets advice if it needs more steps than this, twice the default budget,
SLOW_STEPS = 100
# and if a change spares at least this share of them.
WORTHWHILE_SAVING = 0.5
# The budgets that are tried. Each is a round number, about 1.5 times the one before.
BUDGETS = (10, 15, 20, 30, 40, 60, 80, 100, 150, 200, 300, 400, 600, 800, 1000)
# From this budget on, a solve is given up unless its pace would bring it home within the last.
PATIENT_STEPS = 80
# A raised budget is this many times one that sufficed, since other data will need more.
HEADROOM = 1.5
# The residuals that are aimed at, as shares of the limit. Where a small residual hides a large
# distance, the next is tried; the last suits a radius of 0.9999.
GOALS = (1.0, 3e-2, 1e-3)
# The dampings that are tried, as shares of the one that the spectrum suggests. Far from the fixed
# point the spectrum is another, so more caution may be needed.
DAMPING_SHARES = (1.0, 0.5, 0.25)
# A damping is worth a trial only if it differs from the model's own by more than this factor.
OTHER_DAMPING = 1.1
# How many changes that work on the worst batch are tried on all the data.
MOST_VERIFICATIONS = 6
# A longer run has the radii of its fixed point if it ends within this relative distance of it,
# which is the default limit of `far-from-equilibrium`,
NEAR_THE_END = 1e-2
# and if their bars end this far below the limit.
CLEAR_MARGIN = 0.05
# A change that leaves no more than this share of the samples unsound, or just one, is mentioned.
FEW_SAMPLES = 0.05
# The state has collapsed if the samples end this share as far apart as they began. It is the limit
# of the distance, at which a solve towards one point for all inputs would be stopped.
COLLAPSED_SPREAD = 1e-2
# The weight of `convergence_penalty` that the remedies give; see docs/reliability.md.
PENALTY_WEIGHT = 0.02
# A residual is clearly smaller than another below this share of it.
CLEAR_GAIN = 0.5
# A state this many times as large as its first step has run away, as on z + 1. A linear map would
# need a radius of 0.99999 to get there.
RUNAWAY = 1e5
# A solver that cannot be run by itself is tried in its model, with these multiples of its steps.
GUESSED_FACTORS = (3, 10, 30)
