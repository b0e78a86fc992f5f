import sys
import zipfile

import pytest
import torch

from silva_audit.errors import AuditError
from silva_audit.load import load_data, load_model
from silva_audit.settings import Limits


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def save(tmp_path):
    def save(value, name="saved.pt", **options):
        torch.save(value, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def archive(tmp_path):
    """A torch file around a hand-written pickle."""

    def archive(stream, records=(), compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(tmp_path / "made.pt", "w", compression) as file:
            file.writestr("made/data.pkl", b"\x80\x02" + stream + b".")
            for key, content in enumerate(records):
                file.writestr(f"made/data/{key}", content)
        return tmp_path / "made.pt"

    return archive


@pytest.fixture
def model_in():
    return lambda path, limits=None, **options: load_model(
        path, limits=limits or Limits(), **options
    )


@pytest.fixture
def data_in():
    def data_in(spec, model=None, limits=None, **options):
        model = torch.nn.Linear(3, 2) if model is None else model
        return load_data(str(spec), model, limits=limits or Limits(), **options)

    return data_in


@pytest.fixture
def refusal():
    """The message that a load is refused with, which must be one printable line."""

    def refusal(load, *arguments, **options):
        with pytest.raises(AuditError) as caught:
            load(*arguments, **options)
        assert str(caught.value).isprintable()
        return str(caught.value)

    return refusal
