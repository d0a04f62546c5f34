import ast
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src" / "thinwire"
DESIGN = Path(__file__).parents[1] / "docs" / "design.md"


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
    assert "thinwire.training.driver" in imports["thinwire.training.run"]
    assert find_cycles(imports) == []


def documented_order():
    """The names in the first column of the design's table of packages, from the top."""
    section = DESIGN.read_text("utf-8").partition("## Packages")[2].partition("\n## ")[0]
    first_cells = [line.split("|")[1] for line in section.splitlines() if line.startswith("|")]
    return re.findall(r"`(\w+)`", " ".join(first_cells))


def package_of(module):
    return module.partition(".")[2].partition(".")[0] or "__init__"


def upward_imports(imports, order):
    pairs = [(module, other) for module, imported in imports.items() for other in imported]
    return sorted(pair for pair in pairs if order.index(package_of(pair[0])) > order.index(package_of(pair[1])))


def test_imports_point_down_the_documented_order():
    imports = read_imports(SOURCE)
    order = documented_order()
    assert sorted(order) == sorted({package_of(module) for module in imports})
    assert upward_imports(imports, order) == []
    imports["thinwire.errors"].add("thinwire.cli")
    assert upward_imports(imports, order) == [("thinwire.errors", "thinwire.cli")]


def test_objectives_import_nothing_that_communicates():
    imports = read_imports(SOURCE)
    used = {package_of(other) for module in imports if package_of(module) == "objectives" for other in imports[module]}
    assert "kernels" in used
    assert not used & {"sites", "teams", "exchange", "transport"}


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
