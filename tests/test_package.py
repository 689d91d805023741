"""The layout that docs/architecture.md describes."""

import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import natgrad

ROOT = Path(natgrad.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text("utf-8")
    )
    for path in ROOT.rglob("*.py")
}


def imports_of(module):
    """The library's modules that `module` imports, in a function or for its annotations too."""
    names = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            names |= {name if name in MODULES else node.module for name in inner}
    return names & MODULES.keys()


def test_no_import_runs_in_a_circle():
    order = list(graphlib.TopologicalSorter({name: imports_of(name) for name in MODULES}).static_order())
    assert order.index("natgrad.operators.base") < order.index("natgrad.cli")


def test_each_part_imports_only_from_those_above_it_on_the_architecture_page():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| (`.*?) \|", page.partition("## The parts")[2].partition("\n## ")[0], re.M)
    order = [name for row in rows for name in re.findall(r"`(\w+)(?:/|\.py)`", row)]
    for module in MODULES.keys() - {"natgrad"}:
        allowed = order[: order.index(module.split(".")[1]) + 1]
        assert {name.split(".")[1] for name in imports_of(module) - {"natgrad"}} <= set(allowed), module


def test_no_two_classes_share_a_name():
    homes = collections.defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}


@pytest.mark.slow
def test_importing_loads_no_extra_and_changes_no_setting():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import natgrad
assert dict(jax.config.values) == before
extras = {"flax", "huggingface_hub", "matplotlib", "orbax", "pooch", "rich", "sklearn", "tokenizers", "tyro"}
assert not extras & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_no_package_uses_the_private_members_of_another():
    defined, used = collections.defaultdict(set), set()
    for name, tree in MODULES.items():
        package = name.partition(".")[2].partition(".")[0]
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[package].add(node.name)
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") not in ("self", "cls"):
                used.add((package, node.attr))
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("natgrad"):
                used.update((package, alias.name) for alias in node.names)
    private = {name for names in defined.values() for name in names if re.match("_[a-zA-Z]", name)}
    assert [(package, name) for package, name in used if name in private - defined[package]] == []
