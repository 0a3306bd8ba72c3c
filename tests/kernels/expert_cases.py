"""Experts with a routing, and their answer worked out pair by pair."""

from dataclasses import dataclass

import torch

from marula.kernels.device_matrix import DeviceMatrix
from marula.kernels.formats import Weights
from marula.kernels.gating import Gate
from tests.kernels.weight_cases import random_weights

HIDDEN, INNER = 136, 24


@dataclass
class Case:
    gate_up: Weights
    down: Weights
    gate: Gate
    count: int
    inputs: tuple
    expected: torch.Tensor

    def matrices(self, dtype):
        return [DeviceMatrix.of(each, dtype, self.count) for each in (self.gate_up, self.down)]

    def check(self, run, dtype, tolerance):
        """Two rows of padding come first. They hold NaN, and choose experts that do not exist."""
        x, chosen, shares = (torch.cat((each[[0, 0]], each)) for each in self.inputs)
        x[:2], shares[:2], chosen[0], chosen[1] = torch.nan, torch.nan, -5, 10**6
        for skipped in (0, 2):
            found = run(x[skipped:].to(dtype), chosen[skipped:], shares[skipped:])[2 - skipped :]
            assert (found - self.expected).norm() < tolerance * self.expected.norm()


def random_case(format, tokens, count, top_k, group, device="cpu"):
    gate_up, first = random_weights(format, count * 2 * INNER, HIDDEN, group, True, device)
    down, second = random_weights(format, count * HIDDEN, INNER, group, True, device)
    x, shares = torch.randn(tokens, HIDDEN, device=device), torch.rand(tokens, top_k, device=device)
    chosen = (torch.rand(tokens, top_k, device=device) ** 3 * count).long()

    def through(dense, bias, rows):
        weights = dense.unflatten(0, (count, -1))[chosen]
        return (weights @ rows[..., None])[..., 0] + bias.view(count, -1)[chosen]

    gate, up = through(first, gate_up.bias, x.double()[:, None]).chunk(2, -1)
    gate, up = gate.clamp(max=1.5), up.clamp(-1.5, 1.5)
    outputs = through(second, down.bias, gate * torch.sigmoid(1.7 * gate) * (up + 1))
    expected = (outputs * shares[..., None]).sum(1)
    return Case(gate_up, down, Gate(1.7, 0.0, 1.5, 1.0), count, (x, chosen, shares), expected)
