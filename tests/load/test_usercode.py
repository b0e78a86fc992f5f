"""What a user is told when the code that builds a model raises."""

import torch

from tests.cli.running import run

FACTORY = """import torch

def build():
    width = -1
    return torch.nn.Linear(width, 2)
"""


def test_a_factorys_error_names_the_users_line(tmp_path):
    (tmp_path / "broken_net.py").write_text(FACTORY)
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    factory = f"{tmp_path / 'broken_net.py'}:build"
    result = run(tmp_path / "weights.pt", "--model", factory, "--out", tmp_path / "out")
    assert result.refused("at broken_net.py:5; run it in Python")
