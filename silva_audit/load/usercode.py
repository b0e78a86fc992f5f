"""Python that the user names on the command line: the only code that a load runs."""

import importlib
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from silva_networks.solvers import Update

from ..capture.dataflow.calls import is_users
from ..errors import AuditError, describe
from ..runtime.isolation import own_randomness
from ..runtime.quoting import quoted_list
from .files import sha256

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([\w.]+)(?:\(\))?")


def split_reference(spec: str) -> tuple[str, str] | None:
    """Return the two halves of `file.py:function` or `package.module:function`, or `None`."""
    match = _REFERENCE.fullmatch(spec.strip())
    return (match[1], match[2]) if match else None


@contextmanager
def _running(what: str) -> Iterator[None]:
    """Seed the user's code so that runs repeat, and turn its failure into one clear error."""
    try:
        with own_randomness(0):
            yield
    except SystemExit:
        raise AuditError(
            f'{what} called sys.exit; put the script\'s own work under if __name__ == "__main__"'
        ) from None
    except Exception as error:
        cause = f"{what} raised {describe(error)}{_users_line(error)}"
        raise AuditError(f"{cause}; run it in Python to see why") from None


def _users_line(error: Exception) -> str:
    """Return where an exception last passed through the user's code, or "" if it never did."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_code):
            return f" at {Path(frame.f_code.co_filename).name}:{line}"
    return ""


@contextmanager
def _searching(*folders: Path) -> Iterator[None]:
    """Put folders first on `sys.path`, and afterwards last, for imports inside functions."""
    entries = list(dict.fromkeys(str(folder.resolve()) for folder in folders))
    sys.path[:0] = entries
    importlib.invalidate_caches()
    try:
        yield
    finally:
        for entry in entries:
            sys.path.remove(entry)
            if entry not in sys.path:
                sys.path.append(entry)


def import_file(path: Path) -> ModuleType:
    """Return a Python file as a module, run once.

    It gets a name of its own, so that two files called `model.py` do not collide.
    """
    if not path.is_file():
        raise AuditError(f"{path} is not a Python file; check the path")
    name = f"{path.stem}_{sha256(path)[:12]}".replace(".", "_")
    known = sys.modules.get(name)
    if known is not None and known.__file__ == str(path.resolve()):
        return known
    loader = SourceFileLoader(name, str(path.resolve()))
    spec = spec_from_file_location(name, loader.path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        with _searching(path.parent, Path.cwd()), _running(f"importing {path}"):
            loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def import_home(home: str) -> ModuleType:
    """Return the module that the first half of a reference names: a file, or a dotted name."""
    if home.endswith(".py"):
        return import_file(Path(home).expanduser())
    with _searching(Path.cwd()), _running(f"importing {home}"):
        return importlib.import_module(home)


def call_function(module: ModuleType, name: str, keywords: Mapping[str, Any] | None = None) -> Any:
    """Return the result of a function or class of `module`.

    `keywords` are those of `--arg`, or `None` for a function that `--arg` does not reach.
    """
    home = Path(module.__file__ or module.__name__).name
    function: Any = module
    for part in name.split("."):
        function = getattr(function, part, None)
    if function is None:
        defined = [key for key, value in vars(module).items() if _defined_in(module, value)]
        raise AuditError(f"{home} has no {name!r}; it defines {quoted_list(defined) or 'nothing'}")
    if isinstance(function, nn.Module) or not callable(function):
        raise AuditError(f"{home}:{name} is not a function; name one that returns it")
    _check_keywords(function, f"{home}:{name}", keywords)
    with _running(f"{home}:{name}"):
        return function(**(keywords or {}))


def _check_keywords(
    function: Callable[..., Any], shown: str, keywords: Mapping[str, Any] | None
) -> None:
    """Raise `AuditError` unless the function, which messages name as `shown`, takes just these."""
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**(keywords or {}))
    except TypeError as error:
        takes = quoted_list(signature.parameters, 12) or "no arguments"
        raise AuditError(f"--arg: {shown} {error}; it takes {takes}") from None
    try:
        signature.bind(**(keywords or {}))
    except TypeError as error:
        cure = "name a function that takes none" if keywords is None else "pass --arg NAME=VALUE"
        raise AuditError(f"{shown} needs arguments ({error}); {cure}") from None


def _defined_in(module: ModuleType, value: Any) -> bool:
    """Return whether `value` is a class or function that `module` defines, and not imports."""
    definition = inspect.isclass(value) or inspect.isfunction(value)
    return definition and value.__module__ == module.__name__


def _is_model_part(value: Any) -> bool:
    """Return whether `value` is a module class or an update rule, other than one of torch's own.

    Those are for the allow-list to judge.
    """
    is_part = inspect.isclass(value) and issubclass(value, nn.Module | Update)
    return is_part and not value.__module__.startswith("torch.")


class OwnCode:
    """What the user's files add to the allow-list: what they define, and the parts they import."""

    def __init__(self, modules: Iterable[ModuleType] = ()) -> None:
        self._entries: dict[tuple[str, str], Any] = {}
        for module in modules:
            file = Path(module.__file__ or "")
            stem = file.parent.name if file.stem == "__init__" else file.stem
            for name, value in vars(module).items():
                if _defined_in(module, value):
                    for home in ("__main__", "__mp_main__", stem, module.__name__):
                        self._entries[home, name] = value
                elif _is_model_part(value):
                    self._entries[value.__module__, value.__name__] = value

    def find(self, path: str) -> Any:
        """Return the user's class or function at this dotted path, or `None`.

        A model saved as part of a package names `models.net.Net` for `net.py`'s `Net`.
        """
        home, _, name = path.rpartition(".")
        if (home, name) in self._entries:
            return self._entries[home, name]
        return self._entries.get((home.split(".")[-1], name))

    def holds(self, value: Any) -> bool:
        """Return whether `value` is one of the user's classes or functions, or an instance."""
        return any(entry is value or entry is type(value) for entry in self._entries.values())
