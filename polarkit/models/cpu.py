"""Faster equivalents of two stock modules on a CPU. They hold the same weights, so saved models stay stock."""

import torch
from torch import nn

# oneDNN builds a kernel for each size of batch, which a narrower product does not repay.
ONEDNN_WIDTH = 128


class OneDnnLinear(nn.Linear):
    """torch sends fp32 products to MKL, which runs at half of oneDNN's speed on AMD processors."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or inputs.dtype != torch.float32:
            return super().forward(inputs)
        return torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, "none", [], "")


class ThriftyDropout(nn.Dropout):
    """Spends 16 random bits on an element. Stock dropout spends 64, on one thread, and rivals the products in cost."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.training or not 0 < self.p < 1:
            return super().forward(inputs)
        words = torch.empty(inputs.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        bits = words.view(torch.int16)[: inputs.numel()].view(inputs.shape)
        kept = torch.ge(bits, round(self.p * 2**16) - 2**15, out=torch.empty(inputs.shape, dtype=inputs.dtype))
        return (inputs * kept).mul_(1 / (1 - self.p))


def speed_up(model: nn.Module) -> None:
    onednn = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = ThriftyDropout
        elif type(module) is nn.Linear and onednn and module.in_features >= ONEDNN_WIDTH:
            module.__class__ = OneDnnLinear
