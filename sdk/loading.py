"""Finds the controller in a team's Python file."""

import importlib.util
import inspect
import sys
import traceback
from pathlib import Path
from types import ModuleType

from ..schemas.errors import BadInput
from .controller import Controller

_MODULE = "opentwine_team_controller"


def load_controller(target: str) -> Controller:
    """`FILE.py`, or `FILE.py:Name` where the name is a class or an instance."""
    file, colon, wanted = target.rpartition(":")
    if not colon or not wanted.isidentifier():
        file, wanted = target, ""
    path = Path(file)
    module = _import(path)
    found = getattr(module, wanted, None) if wanted else _only_class(module, path)
    if isinstance(found, Controller):
        return found
    if not (inspect.isclass(found) and issubclass(found, Controller)):
        raise BadInput(f"{path} has no Controller named {wanted}")
    if inspect.isabstract(found):
        raise BadInput(f"{path}: {found.__name__} has no decide method")
    try:
        return found()
    except Exception as error:
        raise BadInput(_explain(path, error)) from error


def _import(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(_MODULE, path.absolute())
    if not path.is_file() or spec is None or spec.loader is None:
        raise BadInput(f"{path} is not a Python file")
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    # As when the file is run as a script, it can import its neighbours.
    sys.path.insert(0, str(path.absolute().parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise BadInput(_explain(path, error)) from error
    return module


def _only_class(module: ModuleType, path: Path) -> type[Controller]:
    classes = [
        value
        for _, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, Controller) and value.__module__ == _MODULE
    ]
    classes = [value for value in classes if not inspect.isabstract(value)] or classes
    if not classes:
        raise BadInput(f"{path} defines no subclass of opentwine.sdk.Controller")
    if len(classes) > 1:
        names = ", ".join(value.__name__ for value in classes)
        raise BadInput(f"{path} defines {names}: choose one, as in {path}:{classes[0].__name__}")
    return classes[0]


def _explain(path: Path, error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path.absolute())]
    return f"{path}{f':{lines[-1]}' if lines else ''}: {type(error).__name__}: {error}"
