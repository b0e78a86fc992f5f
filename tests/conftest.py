import os

import pytest
import torch

# Tests run in parallel, a process a core; the commands that they start inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
