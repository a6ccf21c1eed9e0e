"""What a program can rely on in a checkout: names, signatures and fields. Run in a release's root, it prints them.

PYTHONPATH=. python tests/interface.py > tests/data/release-X/interface.json
"""

import ast
import dataclasses
import importlib
import inspect
import json
import sys
from pathlib import Path

PACKAGES = ("common", "envs", "tools")
SCRIPTS = ("sft", "rloo_ebm", "trace_rl", "agent_rl")


def shown(default):
    if isinstance(default, frozenset | set):
        return repr(sorted(default))
    return "<function>" if inspect.isfunction(default) else repr(default)


def parameters(function):
    """As `name`, `name=default`, `*name` or `**name`, with a lone `*` before those that can only be keywords."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else f"={shown(parameter.default)}"
        words.append(stars + parameter.name + default)
    return words


def members(kind):
    """A class's public methods with their parameters, and its attributes with None."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.partition(".")[0] not in (*PACKAGES, *SCRIPTS):
            continue
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                found.setdefault(node.attr, None)
        found |= dict.fromkeys(vars(base).get("__annotations__", ()))
        found |= {name: parameters(it) if inspect.isfunction(it) else None for name, it in vars(base).items()}
    called = ("__init__", "__call__", "__len__", "__getitem__")
    found = {name: value for name, value in found.items() if not name.startswith("_") or name in called}
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        found["__init__"] = ["self", *parameters(kind)]
    return found


def describe(value):
    if inspect.isclass(value):
        return {"bases": [base.__name__ for base in value.__mro__[1:]], "members": members(value)}
    return parameters(value) if inspect.isfunction(inspect.unwrap(value)) else None


def interface(module_name):
    """What the module defines is described. What a script takes from the project's packages is only named."""
    module, found = importlib.import_module(module_name), {}
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[node.name] = describe(getattr(module, node.name))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (it for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
            found |= {name.id: None for name in stored if hasattr(module, name.id)}
        elif module_name in SCRIPTS and isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGES):
            found |= {alias.asname or alias.name: None for alias in node.names}
    return {name: value for name, value in found.items() if not name.startswith("_")}


if __name__ == "__main__":
    paths = [path for package in PACKAGES for path in sorted(Path(package).rglob("*.py"))]
    names = [*SCRIPTS, *(".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in paths)]
    lines = (
        f"{json.dumps(f'{name}:{key}')}: {json.dumps(it)}" for name in names for key, it in interface(name).items()
    )
    sys.stdout.write("{\n" + ",\n".join(lines) + "\n}\n")
