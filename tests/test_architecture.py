import ast

import pytest
from support import ROOT

# A module may import those after it.
LAYERS = [
    *(
        "__main__",
        "cli",
        "commands",
        "cluster",
        "checks",
        "report",
        "tracking",
        "search",
        "training",
        "inference",
        "evaluation",
    ),
    *("methods", "models", "data", "kernels"),
    *("device", "installation", "plugins", "terminal", "locks", "storage", "outages", "config", "scoped", "errors"),
]
MODULES = [path.relative_to(ROOT / "raybat") for path in sorted((ROOT / "raybat").rglob("*.py"))]


@pytest.mark.parametrize("module", [path for path in MODULES if str(path) != "__init__.py"], ids=str)
def test_imports_run_only_downward_and_only_cluster_knows_ray(module):
    layer, imported = module.parts[0].removesuffix(".py"), []
    for node in ast.walk(ast.parse((ROOT / "raybat" / module).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported += [(prefix + alias.name).split(".") for alias in node.names]
    for top, *rest in imported:
        assert top != "pickle" and (top != "ray" or layer == "cluster")
        if top == "raybat":
            assert LAYERS.index(rest[0]) >= LAYERS.index(layer) if rest else layer == "cli"
