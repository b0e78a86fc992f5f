"""Whose code a frame is, with the paths of each system."""

import json

import pytest
import torch

import silva_networks
from silva_audit import mark
from silva_audit.capture.dataflow import calls
from silva_audit.capture.folders import Folders

PYTHON = r"C:\Users\Ada\Python312\Lib"


@pytest.fixture
def on_windows(monkeypatch):
    torch_folder, ours = rf"{PYTHON}\site-packages\torch", r"\\Server\Share\src\silva_networks"
    monkeypatch.setattr(calls, "_STANDARD_LIBRARY", Folders([PYTHON], "nt"))
    monkeypatch.setattr(calls, "_LIBRARIES", Folders([torch_folder, ours], "nt"))
    monkeypatch.setattr(calls, "_OUR_LIBRARY", Folders([ours], "nt"))
    yield
    calls._is_users_file.cache_clear()
    calls._is_our_librarys_file.cache_clear()


@pytest.mark.parametrize(
    ("file", "whose"),
    [
        (rf"{PYTHON}\site-packages\torch\nn\modules\module.py", "library"),
        (r"c:\users\ada\python312\lib\SITE-PACKAGES\Torch\_ops.py", "library"),
        ("C:/Users/Ada/Python312/Lib/site-packages/torch/_ops.py", "library"),
        (rf"\\?\{PYTHON}\site-packages\torch\_ops.py", "library"),
        (r"c:\Users\Ada\Python312\lib\functools.py", "library"),
        ("<frozen runpy>", "library"),
        (r"\\server\share\src\silva_networks\field.py", "ours"),
        (r"\\?\UNC\Server\Share\src\silva_networks\field.py", "ours"),
        (r"\\Server\Other\src\silva_networks\field.py", "user"),
        (r"D:\Users\Ada\Python312\Lib\site-packages\torch\model.py", "user"),
        (rf"{PYTHON}\site-packages\torchdeq\core.py", "user"),
        (rf"{PYTHON}\Site-Packages\mine\model.py", "user"),
        (rf"{PYTHON}rary\model.py", "user"),
        ("model.py", "user"),
        ("<stdin>", "user"),
    ],
)
def test_windows_paths(on_windows, file, whose):
    code = compile("", file, "exec")
    assert (calls.is_users(code), calls.is_our_library(code)) == (whose == "user", whose == "ours")


def test_case_matters_on_other_systems_and_so_does_a_whole_name():
    folders = Folders(["/opt/my-packages/lib/python3.12"], "posix")
    assert folders.hold("/opt/my-packages/lib/python3.12/functools.py")
    assert not folders.hold("/opt/my-packages/Lib/python3.12/model.py")
    assert not folders.hold("/opt/my-packages/lib/python3.12-work/model.py")
    assert not folders.hold("/opt/my-packages/lib/python3.12/dist-packages/model.py")


def test_this_systems_own_code():
    functions = (json.dumps, torch.nn.Linear.forward, silva_networks.fixed_point, mark)
    assert not any(calls.is_users(function.__code__) for function in functions)
    assert calls.is_users(test_this_systems_own_code.__code__)
