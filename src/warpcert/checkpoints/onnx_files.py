"""An ONNX file as a network. onnxruntime casts its votes, on the CPU, with standard operators only."""

import hashlib
import importlib.util
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warpcert.checkpoints.onnx_operators import run_in_torch
from warpcert.errors import WarpcertError, first_line
from warpcert.features import is_a_width
from warpcert.models.foreign import ForeignNetwork

_STANDARD = ("", "ai.onnx", "ai.onnx.ml")


class _Runtime(nn.Module):
    def __init__(self, content: bytes, takes: str, gives: str) -> None:
        super().__init__()
        self.content, self.takes, self.gives = content, takes, gives

    def __getstate__(self) -> dict[str, Any]:
        """A session can be neither copied nor sent to a worker, so each copy opens its own."""
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
        # Its idle threads would otherwise spin on the cores that PyTorch is using.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            return onnxruntime.InferenceSession(self.content, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise WarpcertError(f"onnxruntime cannot run it ({first_line(error)})") from error

    def forward(self, clouds: Tensor) -> Tensor:
        [logits] = self.session.run([self.gives], {self.takes: clouds.detach().cpu().numpy()})
        return torch.from_numpy(logits).to(clouds.device)


class OnnxNetwork(ForeignNetwork):
    module: _Runtime

    def __init__(self, model: Any) -> None:
        from onnx import TensorProto

        stored = {tensor.name for tensor in model.graph.initializer}
        inputs = [own for own in model.graph.input if own.name not in stored]
        outputs = [own.name for own in model.graph.output]
        if len(inputs) != 1 or not outputs:
            raise WarpcertError(f"it has {len(inputs)} inputs and {len(outputs)} outputs; a classifier takes one input")
        kind = inputs[0].type.tensor_type
        shape = [size.dim_value if size.dim_value > 0 else None for size in kind.shape.dim]
        if kind.elem_type != TensorProto.FLOAT or len(shape) != 3 or not any(map(is_a_width, shape[1:])):
            raise WarpcertError("its input is not float32 of shape (batch, points, 3) or (batch, 3, points)")
        content = model.SerializeToString()
        runtime = _Runtime(content, inputs[0].name, "logits" if "logits" in outputs else outputs[0])
        super().__init__(runtime, shape, hashlib.sha256(content).hexdigest())
        _ = runtime.session  # A faulty graph is refused now, under its file's name.

    def in_plain_sight(self, points: Tensor) -> Tensor:
        import onnx

        graph, clouds = onnx.load_model_from_string(self.module.content).graph, points.cpu()
        return run_in_torch(graph, {self.module.takes: clouds.mT if self.channels_first else clouds}, self.module.gives)


def load_onnx(path: Path) -> OnnxNetwork:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise WarpcertError("ONNX needs onnx and onnxruntime; install warpcert with its onnx extra")
    import onnx
    import onnx.inliner

    model = onnx.load_model_from_string(path.read_bytes())
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for part in list(_parts(model)):
        if isinstance(part, onnx.NodeProto) and part.domain not in _STANDARD:
            raise WarpcertError(f"it has the custom operator {part.domain}.{part.op_type}, and none is ever loaded")
        if isinstance(part, onnx.TensorProto) and part.data_location == part.EXTERNAL:
            _take_in(part, path.parent.resolve())
    return OnnxNetwork(model)


def _parts(message: Any) -> Iterator[Any]:
    """Nodes and tensors may lie at any depth: in attributes, subgraphs and sparse tensors."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        value = getattr(message, field.name)
        if not hasattr(value, "DESCRIPTOR"):
            for item in value:
                yield from _parts(item)
        elif message.HasField(field.name):
            yield from _parts(value)


def _take_in(tensor: Any, folder: Path) -> None:
    """Move external data into the model, so that onnxruntime opens no file, and the hash covers every weight."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    file = (folder / location).resolve()
    if not file.is_relative_to(folder):
        raise WarpcertError(f"it keeps weights in {location!r}, outside its own folder")
    if not file.is_file():
        raise WarpcertError(f"it keeps weights in {location!r}, which is missing")
    with file.open("rb") as data:
        data.seek(int(entries.get("offset", 0)))
        tensor.raw_data = data.read(min(int(entries.get("length", -1)), file.stat().st_size))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")
