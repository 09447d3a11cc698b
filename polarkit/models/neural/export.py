"""Converting a stock model to ONNX with integer weights."""

import contextlib
import io
import logging
import warnings
from pathlib import Path

import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

from polarkit.errors import UserError
from polarkit.models.neural.backend import load_model


class RowScaledLinear(nn.Linear):
    """The runtime rounds a whole batch on one scale, so one extreme token would blur all others. This levels them."""

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        scale = torch.maximum(inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True)).clamp(min=1e-6)
        outputs = nn.functional.linear(inputs * (1 / scale), self.weight) * scale
        return outputs if self.bias is None else outputs + self.bias


def convert(folder: Path, scratch: Path, bits: int) -> Path:
    model = load_model(folder, attn_implementation="eager").eval()
    for module in model.base_model.modules():
        if type(module) is nn.Linear:
            module.__class__ = RowScaledLinear
    ids = torch.arange(5, 21).view(2, 8)
    example = {"input_ids": ids, "attention_mask": (ids < 19).long()}
    shapes = dict.fromkeys(example, (torch.export.Dim.DYNAMIC,) * 2)
    result = scratch / "int8"
    result.mkdir()
    # Both libraries narrate every step, on standard output too, where the table may be going.
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            exported = torch.onnx.export(model, (), kwargs=example, dynamic_shapes=shapes, verbose=False)
            exported.save(scratch / "fp32.onnx", external_data=True)
            quantize_dynamic(
                scratch / "fp32.onnx",
                result / "model.onnx",
                op_types_to_quantize=["MatMul"],
                per_channel=True,
                reduce_range=bits == 7,
                use_external_data_format=True,
            )
    except torch.onnx.OnnxExporterError:
        raise UserError(f"A {model.config.model_type} model can't be exported to ONNX. Leave out --int8.") from None
    finally:
        logging.disable(disabled)
    return result
