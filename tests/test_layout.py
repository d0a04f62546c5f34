import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "thinwire"
# `compressors.base` imports its own package, which imports every compressor.
COMPRESSORS = ("", ".base", ".bits", ".cosine", ".identity", ".per_tensor", ".qsgd", ".rand_k", ".sign", ".top_k")
KNOWN_CYCLES = [[f"thinwire.compressors{module}" for module in COMPRESSORS]]


def read_imports(root):
    """Each module's imports from within the package, wherever in the file they stand."""
    paths = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    imports = {module: set() for module in paths}
    for module, path in paths.items():
        package = path.relative_to(root.parent).parent.parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imports[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                origin = ".".join(filter(None, [*start, node.module]))
                names = (f"{origin}.{alias.name}" for alias in node.names)
                imports[module] |= {name if name in paths else origin for name in names}
    return {module: imported & paths.keys() for module, imported in imports.items()}


def find_cycles(imports):
    """The groups of modules that all reach each other."""
    reached = {}
    for module, direct in imports.items():
        reached[module], new = set(), direct
        while new:
            reached[module] |= new
            new = set().union(*map(imports.get, new)) - reached[module]
    groups = {tuple(sorted(other for other in reached[module] if module in reached[other])) for module in imports}
    return sorted(map(list, filter(None, groups)))


def test_no_modules_import_each_other():
    imports = read_imports(SOURCE)
    assert "thinwire.report.results" in imports["thinwire.report"]
    assert find_cycles(imports) == KNOWN_CYCLES


@pytest.mark.parametrize(
    "way_back",
    [
        "import top.a",
        "from top import a",
        "from ..a import name",
        "from .. import a",
        "def later():\n    from top.a import name",
        "if TYPE_CHECKING:\n    from top.a import Name",
    ],
)
def test_every_form_of_import_can_close_a_cycle(tmp_path, way_back):
    files = {"__init__": "", "a": "from top.sub import name", "sub/__init__": "from .b import name", "sub/b": way_back}
    (tmp_path / "top" / "sub").mkdir(parents=True)
    for name, code in files.items():
        (tmp_path / "top" / f"{name}.py").write_text(code)
    assert find_cycles(read_imports(tmp_path / "top")) == [["top.a", "top.sub", "top.sub.b"]]
