"""Linear layers on packed weights, and running several that share an input as one."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .backends import triton_gemm
from .memory import release_mapped_pages, trim_heap
from .weight_on_demand import WeightOnDemand

if TYPE_CHECKING:
    from .cpu.matrix import PanelMatrix

log = logging.getLogger(__name__)

# Far above the rounding of 8-bit weights, and far below the error of a wrong layout.
_TOLERANCE = 0.2

# [rows, in] to [rows, out]. On a CPU the result is float32; elsewhere it has the model's type.
Product = Callable[[Tensor], Tensor]
WeightFormat = Literal["int8"] | None


class PackedLinear(nn.Module):
    """A linear layer whose weights are in a form of its own. `like` gives their type and device."""

    def __init__(self, in_features: int, out_features: int, bias: Tensor | None, like: Tensor) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.bias = None if bias is None else nn.Parameter(bias.detach().clone(), requires_grad=False)
        self.pose_as(like)

    def pose_as(self, like: Tensor) -> None:
        """Set the type and the device that model code sees in `weight`."""
        self.weight = WeightOnDemand(self.dense_weight, (self.out_features, self.in_features), like)

    def multiply(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        out = self.multiply(x.reshape(-1, x.shape[-1]))
        return out.to(x.dtype).view(*x.shape[:-1], self.out_features)

    def dense_weight(self) -> Tensor:
        """The [out, in] weights that this layer multiplies by. A subclass may know a quicker way."""
        identity = torch.eye(self.in_features, dtype=self.weight.dtype, device=self.weight.device)
        return (self.multiply(identity) - self.multiply(torch.zeros_like(identity[:1]))).T.to(identity.dtype)


class PanelLinear(PackedLinear):
    """Numba's product on the CPU."""

    def __init__(self, matrix: "PanelMatrix", bias: Tensor | None, like: Tensor) -> None:
        super().__init__(matrix.in_features, matrix.out_features, bias, like)
        self.matrix = matrix

    def multiply(self, x: Tensor) -> Tensor:
        return self.matrix(x)

    def dense_weight(self) -> Tensor:
        return self.matrix.unpack().to(self.weight.dtype)


class OneDnnLinear(PackedLinear):
    """oneDNN's product, for bfloat16 on CPUs with matrix units, which Numba's does not use."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias, weight)
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)

    def multiply(self, x: Tensor) -> Tensor:
        x = x.to(torch.bfloat16)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return out.float()

    def dense_weight(self) -> Tensor:
        dense: Tensor = self.packed.to_dense()
        return dense


def _has_matrix_units() -> bool:
    allowed = (
        torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return bool(allowed and torch.cpu._init_amx())


def _pack(weight: Tensor, bias: Any, weight_format: WeightFormat, dtype: torch.dtype) -> PackedLinear | None:
    if weight.device.type != "cpu":
        from .int8 import Int8Linear

        return Int8Linear(weight, bias) if weight_format else None
    if dtype == torch.bfloat16 and not weight_format and _has_matrix_units():
        return OneDnnLinear(weight, bias)
    from .cpu.matrix import PanelMatrix

    if weight_format:
        matrix = PanelMatrix.of_int8(weight, bias)
    else:
        matrix = PanelMatrix.of_floats(weight, bias, bfloat16_inputs=dtype == torch.bfloat16)
    return PanelLinear(matrix, bias, weight.new_empty(0, dtype=dtype))


@torch.no_grad()
def pack_linears(
    model: nn.Module, weight_format: WeightFormat = None, dtype: torch.dtype | None = None
) -> None:
    """Swap each plain linear layer for a faster equal, where its device has one.

    With `weight_format="int8"`, the weights are also rounded to 8 bits. `dtype` is the type that a CPU's
    layers will be used in, if that is wider than their weights.
    """
    users = Counter(parameter.data_ptr() for _, parameter in model.named_parameters(remove_duplicate=False))
    faithful: dict[torch.Size, bool] = {}
    for name in [name for name, _ in model.named_modules() if name]:
        module = model.get_submodule(name)
        weight = _plain_weight(module)
        if weight is None or not (packed := _pack(weight, module.bias, weight_format, dtype or weight.dtype)):
            continue
        if weight.shape not in faithful:
            faithful[weight.shape] = _agrees(packed, weight, module.bias)
        if faithful[weight.shape]:
            model.set_submodule(name, packed)
            if users[weight.data_ptr()] == 1:
                release_mapped_pages(weight)
            trim_heap()


def _agrees(packed: PackedLinear, weight: Tensor, bias: Any) -> bool:
    """Try the packed layer on this machine. The first and last outputs are enough to show a wrong layout."""
    x = torch.arange(3.0 * weight.shape[1], device=weight.device).sin().view(3, -1).to(weight.dtype)
    outputs = torch.arange(-min(64, len(weight)), min(64, len(weight)), device=weight.device)
    expected = x.float() @ weight[outputs].float().T + (0 if bias is None else bias[outputs])
    # Weights that are not finite are no fault of the packing.
    if not (packed(x)[:, outputs] - expected).norm() > _TOLERANCE * expected.norm():
        return True
    log.warning("Packed layers of shape %s answer wrongly here, so they stay as they are", [*weight.shape])
    return False


def _plain_weight(module: nn.Module) -> Tensor | None:
    """The [out, in] weights of an nn.Linear or a Conv1D. A subclass may compute something else."""
    weight = getattr(module, "weight", None)
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
        return None
    if type(module) is nn.Linear:
        return weight.data
    return weight.data.T if type(module).__name__ == "Conv1D" else None


def join_linears(layers: Sequence[nn.Module]) -> Product:
    """One product that gives the layers' outputs side by side. It shares their memory and runs no hooks."""
    if all(isinstance(layer, PanelLinear) for layer in layers):
        matrices = [layer.matrix for layer in layers if isinstance(layer, PanelLinear)]
        if joined := matrices[0] if len(matrices) == 1 else type(matrices[0]).join(matrices):
            return joined
    dense = [layer for layer in layers if type(layer) is nn.Linear and layer.weight.device.type != "cpu"]
    if len(dense) == len(layers) and len({layer.bias is None for layer in dense}) == 1:
        weight = _share([layer.weight for layer in dense])
        bias = None if dense[0].bias is None else _share([layer.bias for layer in dense])
        own = triton_gemm(weight.device) if weight.is_contiguous() else None
        return lambda x: (
            own.multiply(x, weight, None, bias) if own and len(x) == 1 else linear(x, weight, bias)
        )
    products = [_product_of(layer) for layer in layers]
    return products[0] if len(products) == 1 else lambda x: torch.cat([each(x) for each in products], dim=1)


def _share(parameters: Sequence[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    joined = torch.cat([parameter.data for parameter in parameters])
    for parameter, view in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
        parameter.data = view
    return joined


def _product_of(layer: nn.Module) -> Product:
    multiply = layer.multiply if isinstance(layer, PackedLinear) else layer.forward
    return lambda x: multiply(x).to(x.dtype).contiguous()
