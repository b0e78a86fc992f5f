import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save as safetensors_bytes
from torch import nn

from tests.zoo.parts import require_torchscript


def written(write, value, **options):
    write(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def zipped(*names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name in names:
            file.writestr(name, "")
    return buffer.getvalue()


def npy(array):
    return written(lambda value, file: np.save(file, value), array)


X = torch.full((64, 3), 1.5)
WHOLE = written(torch.save, X)
FILES = {
    "empty": (b"", "is empty"),
    "truncated": (WHOLE[:-40], "is truncated"),
    "bit flip": (WHOLE.replace(b"\x00\x00\xc0\x3f", b"\x01\x00\xc0\x3f", 1), "fails its checksum"),
    "LFS": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "web page": (b"\n<!DOCTYPE html><title>404</title>", "is a web page"),
    "gzip": (gzip.compress(WHOLE), "unpack it"),
    "zip": (zipped("notes.txt"), "neither torch.save nor NumPy"),
    "workbook": (zipped("xl/workbook.xml"), "save the sheet as CSV"),
    "exported": (zipped("model/archive_format"), "torch.export"),
    "HDF5": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "protocol 4": (written(torch.save, X, pickle_protocol=4), "pickle protocol 4"),
    "protocol 5": (written(torch.save, X, pickle_protocol=5), "pickle protocol 5"),
    "plain pickle": (pickle.dumps([1]), "is a plain pickle"),
    "truncated old": (written(torch.save, X, _use_new_zipfile_serialization=False)[:-9], "damaged"),
    "truncated safetensors": (safetensors_bytes({"x": X})[:-9], "damaged or truncated"),
}


@pytest.mark.parametrize("fault", FILES)
def test_each_fault_has_its_own_cause(fault, write, model_in, data_in, refusal):
    content, cause = FILES[fault]
    path = write("file.pt", content)
    for load in (model_in, data_in):
        message = refusal(load, path)
        assert message.startswith(str(path))
        assert cause in message


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_refused_even_with_trust(tmp_path, model_in, refusal):
    require_torchscript()
    torch.jit.trace(nn.Linear(3, 2), X).save(tmp_path / "traced.pt")
    assert "TorchScript" in refusal(model_in, tmp_path / "traced.pt", trust=True)


def test_missing_files_and_folders(tmp_path, model_in, data_in, refusal):
    assert "does not exist" in refusal(model_in, tmp_path / "absent.pt")
    assert "iris, wine" in refusal(data_in, tmp_path / "absent.pt")
    assert "is a folder" in refusal(model_in, tmp_path)
    assert "without images" in refusal(data_in, tmp_path)
    assert "--data is empty" in refusal(data_in, "")


def test_mislabelled_files(write, save, model_in, data_in, refusal):
    assert "is a NumPy array, not a model" in refusal(model_in, write("a.pt", npy(X.numpy())))
    assert "not a model" in refusal(model_in, write("b.pt", "1,2,3\n"))
    assert "not the .npy file" in refusal(data_in, write("c.npy", "1,2,3\n"))
    assert "holds a Tensor, and no module" in refusal(model_in, save(X))
    assert "holds a Linear and no inputs" in refusal(data_in, save(nn.Linear(3, 2)))
    assert "FUNCTION" in refusal(data_in, write("d.py", "x = 1\n"))
    assert torch.equal(data_in(write("e.safetensors", WHOLE)).inputs, X)


def test_an_array_shorter_than_its_header_says(write, data_in, refusal):
    content = npy(X.numpy())
    assert "is truncated" in refusal(data_in, write("x.npy", content[:-4]))
    huge = content.replace(b"(64, 3), }" + b" " * 12, b"(64000000000000, 3), }")
    assert "tensor-elements" in refusal(data_in, write("x.npy", huge))
