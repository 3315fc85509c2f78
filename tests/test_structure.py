"""The packages depend on each other one way."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(base).with_suffix("").parts).removesuffix(".__init__"): path
    for base, package in ((ROOT, "onnx_patch"), (ROOT / "python", "trtgraft"))
    for path in (base / package).rglob("*.py")
}


def imported_by(module):
    """Imports inside functions count too."""
    for statement in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            names = (f"{statement.module}.{alias.name}" for alias in statement.names)
            yield from (name if name in SOURCES else statement.module for name in names)


IMPORTS = {module: set(imported_by(module)) & SOURCES.keys() for module in SOURCES}


def siblings(importer, imported):
    """The two modules or packages in one folder that such an import ties together."""
    a, b = (f"{name}.__init__".split(".") for name in (importer, imported))
    depth = next(index for index, pair in enumerate(zip(a, b, strict=False)) if len({*pair}) > 1)
    return ".".join(a[: depth + 1]), ".".join(b[: depth + 1])


def circle_in(imports):
    sorter = graphlib.TopologicalSorter()
    for importer, names in imports.items():
        for imported in names - {importer}:
            sorter.add(*siblings(importer, imported))
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_module_or_package_imports_in_a_circle():
    # The top of trtgraft loads its parts on first use, and they read its version.
    assert circle_in(IMPORTS | {"trtgraft": set()}) is None


def test_a_circle_between_packages_is_seen_though_no_module_is_in_one():
    assert set(circle_in({"p.a.x": {"p.b.x"}, "p.b.y": {"p.a.y"}})) == {"p.a", "p.b"}


def test_what_operators_share_knows_no_operator():
    shared = ("onnx_patch.graph", "onnx_patch.plugin", "onnx_patch.matching")
    used = {name for module in SOURCES if module.startswith(shared) for name in IMPORTS[module]}
    assert not [name for name in used if name.startswith(("onnx_patch.ops", "trtgraft"))]
