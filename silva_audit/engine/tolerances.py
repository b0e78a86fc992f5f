"""The budgets of an audit, each with its reason."""

# Each check that costs "worst-points" may rerun the model, so only this many points get them.
# As many get advice.
MOST_POINTS = 8
# The costly checks take some 40 solves of each row that they see. They see at most this many rows,
MOST_INSPECTED = 64
# and at least this many, as a row can only be seen to depend on its batch if it has one.
FEWEST_INSPECTED = 2
# Between those, they see as many as have this many entries times steps, which takes about a second,
CHEAP_INSPECTION = 2**20
# or this share of all samples, which takes about half as long as the survey did.
INSPECTED_SHARE = 1 / 8
# One tensor of more rows than this is streamed, which bounds the memory of the Krylov bases,
LARGEST_WHOLE_BATCH = 2048
# in batches of this many, still large enough to hide Python's overhead.
STREAMED_BATCH = 1024
# The rows on which their independence is tried first. It is a prime, so that another axis is
# unlikely to have the same length and be taken for the rows.
TRIAL_ROWS = 61
# A sample's severity is its radius, or if it is unconverged at least 1, plus this much for each
# tenfold excess of its residual. So unconverged samples rank among the unstable ones.
SEVERITY_PER_DECADE = 0.1
