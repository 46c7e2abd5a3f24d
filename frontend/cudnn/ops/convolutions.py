"""Depthwise causal convolutions of PyTorch tensors."""

from functools import cache
from math import gcd
from typing import Any

import torch

import frontend as fe
from frontend.cudnn.errors import translated
from frontend.ir.layout import Dims

from .formulas import Tensor, declared, described, differentiable

_ACTIVATIONS = {None: "identity", "identity": "identity", "silu": "silu", "swish": "silu"}
_FILTER = {"weight": "channels width", "bias": "channels"}
_UPDATE = {"x": "ROWS channels", "state": "STATES channels kept", **_FILTER, "slots": "ROWS"}
INT64 = fe.DataType_t.INT64


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *,
    seq_idx: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    initial_states: torch.Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: torch.Tensor | None = None,
    backend: str = "auto",
) -> Any:
    """x is (batch, channels, length), and the weight (channels, width). A state is a sequence's last width - 1 columns.

    With `cu_seqlens` the batch is 1, and those are the columns at which its sequences start, then its length.
    """
    if seq_idx is not None:
        raise NotImplementedError("seq_idx is reserved, as in cuDNN; use cu_seqlens")
    if final_states_out is not None and not return_final_states:
        raise ValueError("final_states_out needs return_final_states=True")
    given = {"weight": weight, "bias": bias, "activation": _activation(activation)}
    if cu_seqlens is not None:
        if x.shape[0] != 1:
            raise ValueError(f"with cu_seqlens, x must have a batch of 1, but is {tuple(x.shape)}")
        y, final = _packed(x=x[0], starts=cu_seqlens[:-1], ends=cu_seqlens[1:], states=initial_states, **given)
    elif initial_states is not None or return_final_states:
        y, final = _continued(x=x, states=initial_states, **given)
    elif x.dim() == 3 and x.stride(1) == 1 and x.stride(2) != 1:  # channels last, which the result keeps
        return _channels_last(x=x.transpose(1, 2), **given).transpose(1, 2)
    else:
        return _plain(x=x, **given)
    if not return_final_states:
        return y
    if final_states_out is not None and final_states_out.shape != final.shape:
        raise ValueError(f"final_states_out is {tuple(final_states_out.shape)}, but must be {tuple(final.shape)}")
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_nwh(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, activation: str = "identity"
) -> torch.Tensor:
    """x is (batch, length, channels), and the weight (width, channels)."""
    return _channels_last(x=x, weight=weight.t(), bias=bias, activation=_activation(activation))


def b2b_causal_conv1d(
    x: torch.Tensor, weights_proj: torch.Tensor, weights_mixer: torch.Tensor, skip_bias: torch.Tensor
) -> torch.Tensor:
    """Hyena's block. After a first convolution, each three channels are a gate and two factors for a second one."""
    return _gated(x=x, projection=weights_proj, mixer=weights_mixer, skip=skip_bias)


def causal_conv1d_update(
    x: torch.Tensor,
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *,
    cache_seqlens: torch.Tensor | None = None,
    conv_state_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Takes one more column, x (rows, channels), and shifts it into the state (slots, channels, width - 1 or more).

    `conv_state_indices` gives each row's slot. A row with -1 changes no state, and its result is zeros.
    """
    if cache_seqlens is not None:
        raise NotImplementedError("cache_seqlens is reserved, as in cuDNN")
    return torch.ops.frontend.causal_conv1d_update(
        x, conv_state, weight, bias, conv_state_indices, _activation(activation)
    )


def _activation(name: str | None) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation is {name!r}, but must be None, 'identity', 'silu' or 'swish'")
    return _ACTIVATIONS[name]


def _convolved(graph: fe.Graph, x: Tensor, weight: Tensor, activation: Any, bias: Tensor | None = None) -> Tensor:
    return graph.causal_conv1d(x, weight, bias, fe.Causal_conv1d_attributes(activation=activation))


_plain = differentiable(x="BATCH channels LENGTH", **_FILTER)(_convolved)


@differentiable(x="BATCH LENGTH channels", **_FILTER)
def _channels_last(graph: fe.Graph, x: Tensor, **others: Any) -> Tensor:
    swap = fe.Transpose_attributes(permutation=(0, 2, 1))
    return graph.transpose(_convolved(graph, graph.transpose(x, swap), **others), swap)


@differentiable(x="BATCH channels LENGTH", states="BATCH channels kept", **_FILTER)
def _continued(
    graph: fe.Graph, x: Tensor, weight: Tensor, states: Tensor | None = None, **others: Any
) -> tuple[Tensor, Tensor]:
    kept = _kept(weight, states)
    states = _zeros(graph, x, (*x.shape[:2], kept)) if states is None else states
    whole = graph.concatenate([states, x], fe.Concatenate_attributes(axis=2))
    return _convolved(graph, whole, weight, **others)[..., kept:], whole[..., x.shape[2] :]


@differentiable(x="channels LENGTH", starts="COUNT", ends="COUNT", states="COUNT channels kept", **_FILTER)
def _packed(
    graph: fe.Graph,
    x: Tensor,
    starts: Tensor,
    ends: Tensor,
    weight: Tensor,
    states: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """Moves the sequences apart, puts each one's state in the gap before it, and convolves all that as one sequence."""
    (channels, length), (count,), kept = x.shape, starts.shape, _kept(weight, states)
    along, swap = fe.Scatter_attributes(axis=1), fe.Transpose_attributes(permutation=(1, 0, 2))
    columns = _counting(graph, (1, length), 1)
    gaps_before = graph.identity(starts.reshape(count, 1) <= columns).set_data_type(INT64).sum(0)
    places = columns.reshape(length) + gaps_before.reshape(length) * kept
    gaps = _counting(graph, (count, kept), 0) * kept + _counting(graph, (count, kept), 1)
    whole = graph.scatter(_zeros(graph, x, (channels, length + count * kept)), places, x, along)
    if states is not None:
        whole = graph.scatter(whole, starts.reshape(count, 1) + gaps, graph.transpose(states, swap), along)
    y = _convolved(graph, whole.reshape(1, *whole.shape), weight, **others)
    y = graph.gather(y, places, fe.Gather_attributes(axis=2))
    return y, graph.transpose(graph.gather(whole, ends.reshape(count, 1) + gaps, fe.Gather_attributes(axis=1)), swap)


@differentiable(x="BATCH triples LENGTH", projection="triples width", mixer="channels mixer_width", skip="channels")
def _gated(graph: fe.Graph, x: Tensor, projection: Tensor, mixer: Tensor, skip: Tensor) -> Tensor:
    projected = _convolved(graph, x, projection, "identity")
    product = projected[:, 1::3] * projected[:, 2::3]
    return (_convolved(graph, product, mixer, "identity") + skip.reshape(-1, 1) * product) * projected[:, ::3]


def _kept(weight: Tensor, states: Tensor | None) -> int:
    kept = weight.shape[1] - 1
    if kept < 1 or (states is not None and states.shape[2] != kept):
        raise ValueError(f"the weight is {weight.shape}, but a state needs a width of 2 or more, and is one narrower")
    return kept


def _zeros(graph: fe.Graph, like: Tensor, dims: Dims) -> Tensor:
    return graph.broadcast(graph.constant(0).set_data_type(like.dtype), fe.Broadcast_attributes(dim=dims))


def _counting(graph: fe.Graph, dims: Dims, axis: int) -> Tensor:
    shaped = graph.broadcast(graph.constant(0), fe.Broadcast_attributes(dim=dims))
    return graph.gen_index(shaped, axis).set_data_type(INT64)


@cache  # a CUDA graph may have captured any of these, so none is ever dropped
def _update_graph(inputs: Any, strides: Dims, alignments: Dims, activation: Any, device: torch.device) -> fe.Graph:
    graph = fe.Graph()
    given = declared(graph, inputs)
    x, state, slots = given["x"], given["state"].set_stride(strides), given.get("slots")
    for each, alignment in zip(given.values(), alignments, strict=True):
        each.set_alignment(alignment)
    before = state
    if slots is None:
        state.set_dim((x.shape[0], *state.shape[1:]))
    else:  # an index past the end reads zeros, and writes nothing
        is_padding, slots = slots < 0, graph.binary_select(state.shape[0], slots, slots < 0).set_data_type(INT64)
        before = graph.gather(state, slots, fe.Gather_attributes(axis=0))
    attributes = fe.Causal_conv1d_attributes(activation=activation)
    y, after = graph.causal_conv1d_update(
        x.reshape(*x.shape, 1), before, given["weight"], given.get("bias"), attributes
    )
    y = y.reshape(*x.shape)
    if slots is not None:
        after = graph.scatter(state, slots, after, fe.Scatter_attributes(axis=0))
        y = graph.binary_select(0, y, is_padding.reshape(-1, 1))
    after.set_in_place(state)
    y.set_output(True).set_name("y").set_data_type(x.dtype).set_stride((x.shape[1], 1))
    return graph.build(fe.create_handle(str(device)))


@translated
def _update(x: Any, state: Any, weight: Any, bias: Any, slots: Any, activation: str) -> torch.Tensor:
    """A function of a graph would copy every slot of the state, so this runs its graph in place."""
    others = {"x": x, "weight": weight, "bias": bias, "slots": slots}
    tensors = {name: each.detach().contiguous() for name, each in others.items() if each is not None} | {"state": state}
    alignments = tuple(gcd(16, each.data_ptr()) for each in tensors.values())
    graph = _update_graph(described(_UPDATE, tensors), state.stride(), alignments, activation, x.device)
    graph.execute(tensors | {"y": (y := x.new_empty(x.shape))})
    return y


_library = torch.library.Library("frontend", "FRAGMENT")
_library.define(
    "causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor? slots, str activation)"
    " -> Tensor"
)
_library.impl("causal_conv1d_update", _update, "CompositeExplicitAutograd")
torch.library.register_fake("frontend::causal_conv1d_update", lambda x, *_: x.new_empty(x.shape), lib=_library)
