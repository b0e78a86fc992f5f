"""The thresholds and budgets of loading. Those that a user can change are `settings.Limits`."""

# Pickles.
# Each instruction is charged as this many bytes of `unpacked-mib`: it can make a Python object.
BYTES_AN_INSTRUCTION = 1024
# Values that a pickle may copy or have walked: so many for each of its bytes, and a flat
# allowance. A sound file passes each value on a few times at most.
COPIES_A_BYTE = 8
FREE_COPIES = 2**20
# Values met again through sharing. A block tied hundreds of times stays far below this.
MOST_REPEATS = 2_000_000
# An element that a view repeats (stride 0) costs the file nothing, so it counts this many times
# against `tensor-elements`.
REPEATED_ELEMENT_COST = 64
# No real tensor has more axes, and no real key more parts; longer ones are slow to check or hash.
MOST_AXES = 64
MOST_KEY_PARTS = 8
# A record is used where it lies only at a multiple of this, the size of the widest element.
RECORD_ALIGNMENT = 16

# Weights.
# Containers, and parts of a name's prefix, that are searched for a model's weights. A place as
# deep as `state_dict.ema.model` needs fewer.
DEEPEST_WEIGHTS = 4

# Folders and text.
# Memory for each byte of a JSON file, as Python objects, and of text, as a tokenizer's output.
BYTES_A_JSON_BYTE = 32
BYTES_A_TEXT_BYTE = 32
# Lines in a batch, unless `batch-size` says otherwise. A language model's output has a score for
# every word of its vocabulary at every position, so a batch of 256 can take gigabytes.
TEXT_BATCH_LINES = 16

# Arrays and images.
# Rows on which a layout is tried. One alone would broadcast, and so hide a wrong shape.
TRIAL_ROWS = 2
# A larger array that needs converting is converted a batch at a time, and stays on disk.
EAGER_ELEMENTS = 2**22
# Rows in a batch that we cut ourselves, unless `batch-size` says otherwise, and the most bytes
# of decoded images in one.
BATCH_ROWS = 256
IMAGE_BATCH_BYTES = 64 * 2**20
# Neighbours of each row when a bundled table becomes a graph: a sparse, local one.
GRAPH_NEIGHBOURS = 8

# Tables.
# pandas keeps an object for each column, so a small but very wide file would be slow to read.
MOST_COLUMNS = 2**16
# The start of a text file, in which the delimiter, the header and the decimal mark are found.
HEAD_CHARACTERS = 2**22
HEAD_ROWS = 200
# What CleverCSV is shown. Its time grows with the square of a cell's length.
SNIFFED_LINES = 10
SNIFFED_CHARACTERS = 1000
# Memory for each byte of a CSV file: the shortest cell, two bytes, becomes a float64 in pandas
# and again in the tensor. A Parquet value takes those two float64s as well.
BYTES_A_CSV_BYTE = 8
BYTES_A_PARQUET_VALUE = 16
# pandas pads every row to the widest. Cells allowed after that: so many for each byte of the
# file, and a flat allowance. A full table has at most one for every two bytes.
CELLS_A_BYTE = 2
FREE_CELLS = 2**20
# A column of whole numbers may be labels if it has at least this many rows for each value.
ROWS_A_CLASS = 5
# Below this, float64 holds every whole number, so a table of them can become int64 unchanged.
EXACT_INTEGERS = 2**53

# Synthetic inputs.
# Enough samples for a spread of results, and few enough for a quick audit.
SYNTHETIC_SAMPLES = 32
SYNTHETIC_GRAPHS = 4
SYNTHETIC_NODES = 48
# A smaller graph is little more than a path, so fewer nodes make fewer graphs.
FEWEST_NODES_A_GRAPH = 8
# The largest input that is drawn: 512 MiB of float32.
MOST_SYNTHETIC_ELEMENTS = 2**27
# Layers whose shapes are tried. A model's first is nearly always among the first it registers.
MOST_ENTRY_LAYERS = 4
