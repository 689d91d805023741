import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import natgrad

# The order of docs/architecture.md: each part imports only from those before it.
PARTS = """checks files memory sharding branching likelihoods model operators tracing estimation ewc storage
optimizer migrations inference data pretrained continual cli"""


def test_imports_point_one_way():
    order, root = PARTS.split(), Path(natgrad.__file__).parent
    for path in set(root.rglob("*.py")) - {root / "__init__.py", root / "__main__.py"}:
        part = path.relative_to(root).parts[0].removesuffix(".py")
        imports = [
            node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        names = [f"{node.module}.{alias.name}".split(".") for node in imports for alias in node.names]
        used = {name[1] for name in names if name[0] == "natgrad" and name[1] in order}
        assert used <= set(order[: order.index(part) + 1]), path


def test_importing_loads_no_extra_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import natgrad
assert dict(jax.config.values) == before
assert not {"flax", "matplotlib", "orbax", "pooch", "rich", "sklearn", "tyro"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def modules():
    """Each module's name, with its syntax tree."""
    root = Path(natgrad.__file__).parent
    for path in root.rglob("*.py"):
        yield (
            ".".join(path.relative_to(root.parent).with_suffix("").parts),
            ast.parse(path.read_text("utf-8")),
        )


def test_operators_have_no_import_cycle():
    graph = {
        name: [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        for name, tree in modules()
        if name.startswith("natgrad.operators")
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # which raises for a cycle
    assert order.index("natgrad.operators.base") < order.index("natgrad.operators.kronecker")


def test_no_package_uses_the_private_members_of_another():
    defined, used = collections.defaultdict(set), set()
    for name, tree in modules():
        package = name.split(".")[1]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[package].add(node.name)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
                used.add((package, node.attr))
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("natgrad"):
                used.update((package, alias.name) for alias in node.names)
    private = {name for names in defined.values() for name in names if re.match("_[a-zA-Z]", name)}
    assert [(package, name) for package, name in used if name in private - defined[package]] == []
