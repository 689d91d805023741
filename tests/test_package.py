import ast
import subprocess
import sys
from pathlib import Path

import natgrad

# The order of docs/architecture.md: each part imports only from those before it.
PARTS = """checks files memory sharding branching likelihoods model operators tracing estimation ewc storage
merging influence optimizer inference data continual cli"""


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
