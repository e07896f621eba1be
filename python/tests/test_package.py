"""The package as it is installed."""

import ast
from importlib.resources import files

from hotloop import _native


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_stubs_name_all_that_the_extension_has():
    assert files("hotloop").joinpath("py.typed").is_file()
    stubs = ast.parse(files("hotloop").joinpath("_native.pyi").read_text())
    declared = {own.name: own for own in stubs.body if isinstance(own, (ast.ClassDef, ast.FunctionDef))}
    assert declared.keys() == public(dir(_native))
    for name, own in declared.items():
        if isinstance(own, ast.ClassDef):
            members = (member.name for member in own.body if isinstance(member, ast.FunctionDef))
            assert public(members) == public(vars(getattr(_native, name))), name
