"""The networks of `networks` in PyTorch, and their Fisher by BackPACK and by curvlinops.

Each method returns `(run, read)`. `run(chunk)` is what is timed. `read(run(chunk))` gives {layer: array} in
JAX's layout: the weight's part of the diagonal, or for K-FAC its block times the weight itself.
"""

from collections import OrderedDict
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import nn

from experiments.fisher.networks import DEPTH, HEADS, LENGTH, WIDTH, Params

Method = tuple[Callable[[int], Any], Callable[[Any], dict[str, np.ndarray]]]


class Transformer(nn.ModuleDict):
    """Only the dense layers are modules: curvlinops has no block for an embedding or a norm."""

    def __init__(self, layers: dict[str, nn.Module], rest: dict[str, torch.Tensor]) -> None:
        super().__init__(layers)
        self.rest = rest

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        def norm(name: str, x: torch.Tensor) -> torch.Tensor:
            return nn.functional.layer_norm(x, (WIDTH,), self.rest[name])

        x = self.rest["words"][ids] + self.rest["positions"]
        for i in range(DEPTH):
            qkv = self[f"qkv{i}"](norm(f"before{i}", x)).reshape(len(x), LENGTH, 3, HEADS, -1)
            mixed = nn.functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
            x = x + self[f"out{i}"](mixed.transpose(1, 2).reshape(x.shape))
            x = x + self[f"down{i}"](self[f"up{i}"](norm(f"after{i}", x)).relu())
        return self["last"](x.mean(1))


def to_layer(p: dict[str, np.ndarray]) -> nn.Module:
    w = torch.tensor(p["w"])
    w = w.T if w.ndim == 2 else w.permute(3, 2, 0, 1)
    layer = nn.Linear(*p["w"].shape) if w.ndim == 2 else nn.Conv2d(w.shape[1], len(w), 3, padding=1)
    layer.load_state_dict({"weight": w, "bias": torch.tensor(p["b"])})
    return layer


def to_jax_layout(w: torch.Tensor) -> np.ndarray:
    return (w.T if w.ndim == 2 else w.permute(2, 3, 1, 0)).detach().cpu().numpy()


class Peer:
    """One network with its data, on the same kind of device as JAX uses, in full float32."""

    def __init__(self, name: str, params: Params, x: np.ndarray, y: np.ndarray, device: str) -> None:
        torch.backends.cudnn.allow_tf32 = False
        self.layers = {layer: to_layer(p).to(device) for layer, p in params.items() if "w" in p}
        self.x = torch.tensor(x.transpose(0, 3, 1, 2) if name == "cnn" else x, device=device).contiguous()
        self.y = torch.tensor(y, device=device).long()
        if name == "transformer":
            rest = {k: torch.tensor(*p.values(), device=device) for k, p in params.items() if "w" not in p}
            self.net: nn.Module = Transformer(self.layers, rest)
            return
        modules: OrderedDict[str, nn.Module] = OrderedDict()
        for key, layer in self.layers.items():
            if key == "third":
                modules["flatten"] = nn.Flatten()
            modules[key] = layer
            if key != "last":
                modules[f"{key}_relu"] = nn.ReLU()
            if isinstance(layer, nn.Conv2d):
                modules[f"{key}_pool"] = nn.AvgPool2d(2)
        self.net = nn.Sequential(modules)

    def batches(self, chunk: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return list(zip(self.x.split(chunk), self.y.split(chunk), strict=True))

    def wait(self) -> None:
        if self.x.is_cuda:
            torch.cuda.synchronize()

    def backpack(self, structure: str) -> Method:
        import backpack

        net, loss = backpack.extend(self.net), backpack.extend(nn.CrossEntropyLoss())
        extension = backpack.extensions.DiagGGNExact if structure == "diagonal" else backpack.extensions.KFLR

        def run(chunk: int) -> dict[str, list[torch.Tensor]]:
            means: dict[str, list[torch.Tensor]] = {}
            for x, y in self.batches(chunk):
                with backpack.backpack(extension()):
                    loss(net(x), y).backward()
                for key, layer in self.layers.items():
                    parts = [layer.weight.diag_ggn_exact] if structure == "diagonal" else layer.weight.kflr
                    old = means.get(key, [0] * len(parts))
                    means[key] = [a + b * (len(x) / len(self.x)) for a, b in zip(old, parts, strict=True)]
            self.wait()
            return means

        def read(means: dict[str, list[torch.Tensor]]) -> dict[str, np.ndarray]:
            if structure == "diagonal":
                return {key: to_jax_layout(diagonal) for key, (diagonal,) in means.items()}
            weights = {key: layer.weight for key, layer in self.layers.items()}
            return {
                k: to_jax_layout((g @ weights[k].flatten(1) @ a).view_as(weights[k]))
                for k, (g, a) in means.items()
            }

        return run, read

    def curvlinops(self, structure: str) -> Method:
        from curvlinops import KFACLinearOperator

        params = [p for layer in self.layers.values() for p in (layer.weight, layer.bias)]

        def run(chunk: int) -> Any:
            operator = KFACLinearOperator(
                self.net,
                nn.CrossEntropyLoss(),
                params,
                self.batches(chunk),
                check_deterministic=False,
                fisher_type="type-2",
                num_per_example_loss_terms=1,
                separate_weight_and_bias=False,
                num_data=len(self.x),
            )
            operator.compute_kronecker_factors()
            self.wait()
            return operator

        def read(operator: Any) -> dict[str, np.ndarray]:
            product = operator @ [p.detach() * (p.ndim > 1) for p in params]
            return {key: to_jax_layout(w) for key, w in zip(self.layers, product[::2], strict=True)}

        return run, read


def methods(
    name: str, structure: str, params: Params, x: np.ndarray, y: np.ndarray, device: str
) -> dict[str, Method | str]:
    """Each peer's method, or the reason that it has none."""
    found: dict[str, Method | str] = {}
    for peer, module in (("BackPACK", "backpack"), ("curvlinops", "curvlinops")):
        if find_spec(module) is None:
            found[peer] = "not installed"
        elif device == "cuda" and not torch.cuda.is_available():
            found[peer] = "PyTorch does not see the GPU"
        elif module == "backpack" and name == "transformer":
            found[peer] = "no rule for attention"
        elif module == "curvlinops" and structure == "diagonal":
            found[peer] = "no exact diagonal"
        else:
            found[peer] = getattr(Peer(name, params, x, y, device), module)(structure)
    return found
