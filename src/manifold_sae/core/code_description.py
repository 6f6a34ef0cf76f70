"""Hashes of loaded user code and of the values that it references."""

import dis
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from manifold_sae.core.serialization import hash_json

_OWN_PACKAGE = "manifold_sae"
_LIBRARY_DIRECTORIES = frozenset({"site-packages", "dist-packages"})
# Instances of these library classes are configured through their attributes.
_ATTRIBUTE_CONTAINERS = (SimpleNamespace, BaseModel, torch.nn.Module)


def fingerprint_user_classes(classes: Iterable[type], base: type) -> str | None:
    """Hash the user-defined ones of `classes`, with all user code and values that they reference.

    The hash covers the loaded bytecode, so it needs no source file, and ignores comments and
    docstrings. It is equal across processes, but not across minor versions of Python. Library
    code is represented by its name only.

    Args:
        classes: Subclasses of `base`.
        base: A package that subclasses it is user code, even if installed in site-packages.

    Returns:
        16 hexadecimal digits, or None if all of `classes` are built in.
    """
    user_classes = tuple(cls for cls in classes if _get_package(cls.__module__) != _OWN_PACKAGE)
    if not user_classes:
        return None
    ancestors = (cls for leaf in user_classes for cls in leaf.__mro__ if issubclass(cls, base))
    packages = {_get_package(ancestor.__module__) for ancestor in ancestors} - {_OWN_PACKAGE}
    return hash_json(_CodeDescriber(packages).describe_graph(user_classes))


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]


class _CodeDescriber:
    def __init__(self, user_packages: Collection[str]) -> None:
        self._user_packages = user_packages
        self._objects: list[object] = []  # strong references prevent reuse of their ids
        self._indices: dict[int, int] = {}

    def describe_graph(self, root: object) -> list[Any]:
        """Describe `root`, then each reachable object, breadth first to bound the recursion."""
        descriptions = [self.describe_value(root)]
        return descriptions + [self._describe_object(value) for value in self._objects]

    def describe_value(self, value: Any) -> Any:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return repr(value)
        if isinstance(value, tuple):
            return [self.describe_value(item) for item in value]
        if isinstance(value, Set):  # the iteration order depends on PYTHONHASHSEED
            return [self.describe_value(item) for item in sorted(value, key=repr)]
        if isinstance(value, CodeType):
            instructions = dis.get_instructions(value)
            return [[op.opname, self.describe_value(op.argval)] for op in instructions]
        if isinstance(value, torch.Tensor):
            data = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
            return [str(value.dtype), value.shape, hashlib.sha256(data.numpy()).hexdigest()]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if isinstance(value, ModuleType):
            return value.__name__
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self._objects)
            self._objects.append(value)
        return self._indices[id(value)]

    def _describe_object(self, value: Any) -> Any:
        if isinstance(value, type):
            if not self._is_user_module(value.__module__):
                return f"{value.__module__}.{value.__qualname__}"
            return [self.describe_value(value.__bases__), self._describe_attributes(value)]
        if isinstance(value, FunctionType):
            # `functools.wraps` overwrites `__module__`, but not the globals.
            if self._is_user_module(value.__globals__.get("__name__", "__main__")):
                return self._describe_function(value)
            wrapped = getattr(value, "__wrapped__", None)
            return [value.__module__, value.__qualname__, self.describe_value(wrapped)]
        if (components := _get_components(value)) is not None:
            return self.describe_value(components)
        is_user_object = self._is_user_module(type(value).__module__)
        if is_user_object or isinstance(value, _ATTRIBUTE_CONTAINERS):
            return [self.describe_value(type(value)), self._describe_attributes(value)]
        return repr(value).partition(" at 0x")[0]

    def _describe_attributes(self, owner: Any) -> Any:
        attributes = dict(getattr(owner, "__dict__", {}))
        if not isinstance(owner, type):
            attributes |= {name: getattr(owner, name, None) for name in _get_slot_names(owner)}
        # Dunder data (`__doc__`, `__firstlineno__`, ...) is set by the interpreter and libraries.
        return [
            [name, self.describe_value(value)]
            for name, value in sorted(attributes.items())
            if not name.startswith("__")
            or (isinstance(value, FunctionType) and not name.startswith("__annotate"))
        ]

    def _describe_function(self, function: FunctionType) -> Any:
        instructions = list(_iterate_instructions(function.__code__))
        global_names = {op.argval for op in instructions if op.opname == "LOAD_GLOBAL"}
        references = [function.__globals__.get(name) for name in sorted(global_names)]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                references.append(cell.cell_contents)
        references += self._import_user_modules(function, instructions)
        names = sorted({op.argval for op in instructions if op.opcode in dis.hasname})
        for reference in references:  # extended in the loop, to resolve `package.module.function`
            if isinstance(reference, ModuleType) and self._is_user_module(reference.__name__):
                members = (vars(reference)[name] for name in names if name in vars(reference))
                references += [new for new in members if all(new is not old for old in references)]
        defaults = function.__defaults__, function.__kwdefaults__
        return self.describe_value((function.__code__, defaults, tuple(references)))

    def _import_user_modules(
        self, function: FunctionType, instructions: list[dis.Instruction]
    ) -> Iterator[ModuleType]:
        """Import the user modules that `function` imports in its body."""
        instructions = [op for op in instructions if op.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opname != "IMPORT_NAME":
                continue
            level, from_list = (op.argval for op in instructions[index - 2 : index])
            with suppress(ImportError):  # an optional dependency
                package = function.__globals__.get("__package__")
                name = importlib.util.resolve_name("." * level + instruction.argval, package)
                if self._is_user_module(name):
                    yield importlib.__import__(name, fromlist=from_list or ())

    def _is_user_module(self, name: str) -> bool:
        package = _get_package(name)
        if package in self._user_packages or package == "__main__":
            return True
        if package in (_OWN_PACKAGE, "torch", "numpy") or package in sys.stdlib_module_names:
            return False
        module = sys.modules.get(package)
        spec = module.__spec__ if module else importlib.util.find_spec(package)
        paths = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        return all(_LIBRARY_DIRECTORIES.isdisjoint(PurePath(path).parts) for path in paths)


def _get_components(value: Any) -> tuple[Any, ...] | None:
    """Return the contents of a container or function wrapper, or None for any other object."""
    match value:
        case Mapping():
            return tuple(value.items())
        case list():
            return tuple(value)
        case property():
            return value.fget, value.fset
        case cached_property():
            return (value.func,)
        case partial():
            return value.func, value.args, value.keywords
        case MethodType():
            return value.__func__, value.__self__
    return (value.__wrapped__,) if hasattr(value, "__wrapped__") else None


def _get_slot_names(instance: object) -> list[str]:
    return [name for cls in type(instance).__mro__ for name in vars(cls).get("__slots__", ())]


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`, then those of the functions nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
