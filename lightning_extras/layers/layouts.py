"""The layers that `initialize` knows, and how each lays out its parameters."""

from torch import Tensor, nn

from lightning_extras._compat.patching import is_instance_of

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_LAYERS = (
    *(nn.Linear, nn.Bilinear, nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase, *EMBEDDINGS),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def _is_conv1d_of_gpt2(layer: nn.Module) -> bool:
    """Return whether this is Hugging Face's `Conv1D`: a linear layer whose weight is `(in, out)`."""
    return is_instance_of(layer, "Conv1D") and hasattr(layer, "nf") and not isinstance(layer, _LAYERS)


def is_known_layer(layer: nn.Module) -> bool:
    """Return whether this is a linear, convolution, embedding, attention or recurrent layer."""
    return isinstance(layer, _LAYERS) or _is_conv1d_of_gpt2(layer)


def is_lstm(layer: nn.Module) -> bool:
    """Return whether the layer has an input, a forget, a cell and an output gate, in that order."""
    return isinstance(layer, nn.LSTM | nn.LSTMCell)


def role_of(layer: nn.Module, attribute: str) -> str | None:
    """Return whether a layer's parameter is a "weight", a "bias", the source of a "derived" weight, or none of them."""
    if not is_known_layer(layer) or attribute in ("bias_k", "bias_v"):  # those two are learnt positions
        return None
    if attribute.endswith(("_g", "_v")):
        return "derived"
    return next((role for role in ("weight", "bias") if role in attribute), None)


def blocks_of(layer: nn.Module, attribute: str, *, per_gate: bool) -> int:
    """Return how many matrices that are drawn apart lie one above the other in a parameter."""
    if attribute == "in_proj_weight":
        return 3
    if not per_gate or not attribute.startswith(("weight_ih", "weight_hh")):
        return 1
    if is_lstm(layer):
        return 4
    return 3 if isinstance(layer, nn.GRU | nn.GRUCell) else 1


def is_transposed(layer: nn.Module, attribute: str, *, keras_fans: bool) -> bool:
    """Return whether a parameter's rows are its inputs. For Keras' initializers, those of an embedding are."""
    if isinstance(layer, EMBEDDINGS):
        return keras_fans
    return _is_conv1d_of_gpt2(layer) and attribute == "weight"


def is_matrix_of_weights(layer: nn.Module, param: Tensor) -> bool:
    """Return whether a parameter has two axes longer than 1, and is no scale or bias of a norm layer."""
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm) or nn.parameter.is_lazy(param):
        return False
    return sum(size > 1 for size in param.shape) > 1
