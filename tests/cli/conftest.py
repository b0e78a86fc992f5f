import pytest

from tests.cli.running import enter, save


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    enter(tmp_path, monkeypatch)
    save("good.pt")
    save("bad.pt", max_iter=2)
