"""Reads what `torch.save` wrote, without running any code that the file chooses.

Why not `torch.load`? With `weights_only=False` it runs whatever the file names. With
`weights_only=True` it reads a whole module only once its classes are allowed, and then calls them
with the file's arguments, so allowing `nn.Linear` allows `nn.Linear(10**6, 10**6)`. That
allow-list also belongs to the whole process, and nothing in it stops a file from giving a module
a hook or a new `forward`, which would run when the audit calls the model.

So a file is read in two steps:

1. `read_checkpoint` opens the container (`checkpoint`) and follows the pickle (`unpickler`). A
   class on the fixed list (`allowed`) only receives attributes, and the only calls are to our own
   checked functions (`standins`). Any other name is inert (`placeholders`).
2. `vet` checks the part that will be used, so that calling it is as safe as loading it
   (`vetting`). `check_structure` makes the rest safe to search for that part.

For a file that it accepts, the result is that of `torch.load`, but for what is on purpose:
devices become the CPU, sparse tensors share no memory, a state dict has no `_metadata`, and a
training script's bookkeeping, such as its optimiser, becomes a placeholder.
"""

from .checkpoint import PICKLED, read_checkpoint, read_embedded, read_plain
from .placeholders import Placeholder, UnlistedName, values_in
from .vetting import check_loops, check_structure, vet

__all__ = [
    "PICKLED",
    "Placeholder",
    "UnlistedName",
    "check_loops",
    "check_structure",
    "read_checkpoint",
    "read_embedded",
    "read_plain",
    "values_in",
    "vet",
]
