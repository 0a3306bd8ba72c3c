"""Linear layers on repacked weights, and running several that share an input as one."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ..torch_internals import has_amx, onednn_linear, onednn_repack
from ..transformers_internals import hook_like
from .backends import triton_gemm
from .device_gemm import DeviceGemm, sample_rows
from .device_matrix import DeviceMatrix
from .formats import Weights
from .memory import release_mapped_pages, trim_heap
from .stock_experts import PROJECTIONS, TOLERANCE, StockExperts
from .weight_on_demand import WeightOnDemand

if TYPE_CHECKING:
    from .cpu.matrix import PanelMatrix

log = logging.getLogger(__name__)

# [rows, in] to [rows, out]. On a CPU the result is float32; elsewhere it has the model's type.
Gemm = Callable[[Tensor], Tensor]
WeightFormat = Literal["int8", "fp8"] | None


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
    """Numba's GEMM on the CPU."""

    def __init__(self, matrix: "PanelMatrix", bias: Tensor | None, like: Tensor) -> None:
        super().__init__(matrix.in_features, matrix.out_features, bias, like)
        self.matrix = matrix

    def multiply(self, x: Tensor) -> Tensor:
        return self.matrix(x)

    def dense_weight(self) -> Tensor:
        return self.matrix.unpack().to(self.weight.dtype)


class DeviceLinear(PackedLinear):
    """Quantized weights on a GPU, and those that no panel layout takes on a CPU."""

    def __init__(self, matrix: DeviceMatrix, like: Tensor) -> None:
        super().__init__(matrix.in_features, matrix.out_features, matrix.bias, like)
        self.gemm = DeviceGemm(matrix)

    def multiply(self, x: Tensor) -> Tensor:
        return self.gemm(x)

    def dense_weight(self) -> Tensor:
        return self.gemm.dense(self.weight.dtype)


class OneDnnLinear(PackedLinear):
    """oneDNN's GEMM, for bfloat16 on CPUs with matrix units, which Numba's does not use."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias, weight)
        self.repacked = onednn_repack(weight)

    def multiply(self, x: Tensor) -> Tensor:
        return onednn_linear(x.to(torch.bfloat16), self.repacked, self.bias).float()

    def dense_weight(self) -> Tensor:
        dense: Tensor = self.repacked.to_dense()
        return dense


def repacked_linear(weights: Weights, dtype: torch.dtype) -> PackedLinear:
    """The fastest layer for these weights, on the device that they are on, in a model of type `dtype`."""
    like = weights.codes.new_empty(0, dtype=dtype)
    if like.is_cpu:
        if weights.format == "float" and dtype == torch.bfloat16 and has_amx():
            return OneDnnLinear(weights.codes, weights.bias)
        from .cpu.matrix import PanelMatrix

        if matrix := PanelMatrix.of(weights, dtype):
            return PanelLinear(matrix, None if weights.bias is None else weights.bias.to(dtype), like)
    return DeviceLinear(DeviceMatrix.of(weights, dtype), like)


def quantized(weights: Weights, weight_format: WeightFormat) -> Weights:
    """Round plain weights to a format, with as many scales as their device applies at no cost."""
    if weight_format is None:
        return weights
    group_size = 0
    if weight_format == "int8" and weights.codes.is_cpu:
        from .cpu.matrix import PanelMatrix

        group_size = PanelMatrix.int8_group(weights.codes.shape[1])
    return Weights.quantized(weights.codes, weights.bias, weight_format, group_size)


@torch.no_grad()
def pack_linears(
    model: nn.Module,
    weight_format: WeightFormat = None,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> None:
    """Swap each plain linear layer, and each mixture's experts, for a faster equal where its device has one.

    With `weight_format`, the weights are also rounded to 8 bits. `dtype` is the type that a CPU's layers will
    be used in, if that is wider than their weights. With `device`, each layer moves there as it is swapped.
    """

    def convert(weights: Weights) -> Weights:
        return quantized(weights.with_rows(lambda tensor: tensor.to(device)), weight_format)

    users = Counter(parameter.data_ptr() for _, parameter in model.named_parameters(remove_duplicate=False))
    faithful: dict[object, bool] = {}
    for name, module in _submodules(model):
        if (stock := StockExperts.find(module)) and not stock.experts.down_proj.is_meta:
            replaced = [getattr(stock.experts, each) for each in PROJECTIONS]
            if faithful.get((type(module), replaced[0].shape)) is False:
                continue
            gate_up, down = (convert(stock.weights(each)) for each in PROJECTIONS)
            packed = stock.replacement(stock.gates_first(gate_up), down, dtype or replaced[0].dtype)
            kind, agrees = (type(module), replaced[0].shape), partial(stock.agrees, packed)
        elif (weight := _plain_weight(module)) is not None and (weight.is_cpu or weight_format):
            if faithful.get((nn.Linear, weight.shape)) is False:
                continue
            weights = convert(Weights("float", weight, bias=module.bias))
            replaced, packed = [weight], repacked_linear(weights, dtype or weight.dtype)
            kind, agrees = (nn.Linear, weight.shape), partial(_agrees, packed, weight, module.bias)
        else:
            continue
        if kind not in faithful:
            # A GPU's kernels are tried when they are chosen.
            faithful[kind] = isinstance(packed, DeviceLinear) or agrees()
        if faithful[kind]:
            replace_module(model, name, packed)
            for each in replaced:
                if users[each.data_ptr()] == 1:
                    release_mapped_pages(each)
            trim_heap()


def rounds_inputs(model: nn.Module) -> bool:
    """Whether any layer rounds its inputs to FP8."""
    return any(isinstance(each, DeviceLinear) and each.gemm.rounds_inputs for each in model.modules())


def replace_module(model: nn.Module, name: str, new: nn.Module) -> None:
    """On several GPUs, a module has a hook that brings its inputs to it."""
    old = model.get_submodule(name)
    if new is not old:
        hook_like(old, new)
    model.set_submodule(name, new)


def _submodules(parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Like `named_modules`, but it follows a module's replacement, and keeps no replaced one alive."""
    for name in [name for name, _ in parent.named_children()]:
        yield prefix + name, getattr(parent, name)
        yield from _submodules(getattr(parent, name), f"{prefix}{name}.")


def _agrees(packed: nn.Module, weight: Tensor, bias: Any) -> bool:
    """Try the repacked layer on this machine. Its first and last outputs would show a wrong layout."""
    x = sample_rows(3, weight.shape[1], weight.dtype, weight.device)
    outputs = torch.arange(-min(64, len(weight)), min(64, len(weight)), device=weight.device)
    expected = x.float() @ weight[outputs].float().T + (0 if bias is None else bias[outputs])
    # Weights that are not finite are no fault of the repacking.
    if not (packed(x)[:, outputs] - expected).norm() > TOLERANCE * expected.norm():
        return True
    log.warning("Repacked layers of shape %s answer wrongly here, so they stay plain", [*weight.shape])
    return False


def _plain_weight(module: nn.Module) -> Tensor | None:
    """The [out, in] weights of an nn.Linear or a Conv1D. A subclass may compute something else."""
    weight = getattr(module, "weight", None)
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.is_meta:
        return None
    if type(module) is nn.Linear:
        return weight.data
    return weight.data.T if type(module).__name__ == "Conv1D" else None


def join_linears(layers: Sequence[nn.Module]) -> Gemm:
    """One GEMM that gives the layers' outputs side by side. It shares their memory and runs no hooks."""
    if all(isinstance(layer, PanelLinear) for layer in layers):
        matrices = [layer.matrix for layer in layers if isinstance(layer, PanelLinear)]
        if joined := matrices[0] if len(matrices) == 1 else type(matrices[0]).join(matrices):
            return joined
    on_device = [layer.gemm for layer in layers if isinstance(layer, DeviceLinear)]
    if len(on_device) == len(layers) > 1 and (
        whole := DeviceMatrix.join([each.matrix for each in on_device])
    ):
        return DeviceGemm(whole)
    dense = [layer for layer in layers if type(layer) is nn.Linear and layer.weight.device.type != "cpu"]
    if len(dense) == len(layers) and len({layer.bias is None for layer in dense}) == 1:
        weight = _share([layer.weight for layer in dense])
        bias = None if dense[0].bias is None else _share([layer.bias for layer in dense])
        own = triton_gemm(weight.device) if weight.is_contiguous() else None
        return lambda x: own.gemv(x, weight, bias) if own and len(x) == 1 else linear(x, weight, bias)
    gemms = [_gemm_of(layer) for layer in layers]
    return gemms[0] if len(gemms) == 1 else lambda x: torch.cat([each(x) for each in gemms], dim=1)


def _share(parameters: Sequence[Tensor]) -> Tensor:
    if len(parameters) == 1:
        return parameters[0]
    joined = torch.cat([parameter.data for parameter in parameters])
    for parameter, view in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
        parameter.data = view
    return joined


def _gemm_of(layer: nn.Module) -> Gemm:
    multiply = layer.multiply if isinstance(layer, PackedLinear) else layer.forward
    return lambda x: multiply(x).to(x.dtype).contiguous()
