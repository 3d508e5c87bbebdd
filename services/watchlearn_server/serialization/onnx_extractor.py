"""A feature extractor as an ONNX model, through torch's exporter."""

import warnings

import onnx
import torch

from watchlearn.errors import InvalidInput
from watchlearn_server.networks.base import Network
from watchlearn_server.networks.flat_network import FlatNetwork
from watchlearn_server.networks.torch_extractor import FeatureExtractor

OPSET = 18  # The oldest that the exporter writes.


class _RowsToFeatures(torch.nn.Module):
    def __init__(self, extractor: FeatureExtractor, module: torch.nn.Module) -> None:
        super().__init__()
        self.extractor, self.module = extractor, module

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.extractor.compute_features(self.module, rows)


def export_extractor(network: Network) -> onnx.ModelProto:
    """From preprocessed rows to features. Every name in it starts with "extractor/"."""
    extractor = network.architecture.extractor
    assert extractor is not None
    assert isinstance(network, FlatNetwork), "create_network returns no other kind"
    module = extractor.create_module(seed=0)
    extractor.load_tensors(module, network.storage.get_host_parameters().values, network.constants)
    rows = torch.zeros(2, network.architecture.observation_size)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _RowsToFeatures(extractor, module).eval(),
                (rows,),
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        message = f"the feature extractor {extractor.name!r} cannot be exported to ONNX: {cause}"
        raise InvalidInput(message) from error
    assert program is not None
    return onnx.compose.add_prefix(program.model_proto, "extractor/")
