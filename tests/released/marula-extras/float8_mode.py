import torch
from torch import nn

from marula.kernels.linear import PackedLinear
from marula.quantization.base import QuantizationMode


class Float8Linear(PackedLinear):
    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, layer.bias, like=layer.weight)
        scales = layer.weight.float().abs().amax(1, keepdim=True).clamp(min=1e-12) / 448
        self.register_buffer("scales", scales)
        self.register_buffer("codes", (layer.weight / scales).to(torch.float8_e4m3fn))

    def dense_weight(self):
        return (self.codes.float() * self.scales).to(self.weight.dtype)

    def multiply(self, x):
        return nn.functional.linear(x.to(self.weight.dtype), self.dense_weight(), self.bias)


class Float8(QuantizationMode):
    @torch.no_grad()
    def load_model(self, load, config):
        model = load()
        for name, layer in list(model.named_modules()):
            if type(layer) is nn.Linear and layer is not model.get_output_embeddings():
                model.set_submodule(name, Float8Linear(layer))
        return model
