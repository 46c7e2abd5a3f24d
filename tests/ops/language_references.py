"""The operations of language models, in PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F

from frontend.ops.rng import philox


def rope(x, cos, sin, rope_dim=None, trailing=False, interleaved=False, output_scale=1.0):
    """Each pair is a complex number, and is multiplied by cos + i sin."""
    size, y = rope_dim or x.shape[-1], x.clone()
    places = torch.arange(size) + (x.shape[-1] - size) * trailing
    real, imaginary = places.view(-1, 2).T if interleaved else places.view(2, -1)
    turned = torch.complex(x[..., real], x[..., imaginary]) * torch.complex(*torch.broadcast_tensors(cos, sin))
    y[..., real], y[..., imaginary] = turned.real, turned.imag
    return y * output_scale


def causal_conv1d(x, weight, bias=None, activation="identity"):
    padded = F.pad(x, [weight.shape[1], 0])  # one more than is needed, so that an empty x has a window
    y = (padded.unfold(2, weight.shape[1], 1)[:, :, 1:] * weight[:, None]).sum(3)
    y = y if bias is None else y + bias[:, None]
    return F.silu(y) if activation == "silu" else y


def cross_entropy(logits, labels, **settings):
    loss = F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.long().flatten(), **settings)
    return loss.reshape(labels.shape if settings.get("reduction") == "none" else 1)


def sampling_scores(logits, seed, offset, temperature=1.0, top_k=None, top_p=1.0):
    """Each candidate's score with its noise, its token, and by how much the likelier ones stay under top-p."""
    tokens = torch.arange(logits.shape[-1]).expand(logits.shape)
    if (top_k or np.inf) < logits.shape[-1] or top_p < 1:
        logits, tokens = (each[..., :top_k] for each in logits.sort(descending=True, stable=True))
    shares = (logits / temperature).softmax(-1)
    words = philox(seed, np.arange(logits.numel() // 4 + 1, dtype=np.uint64), offset).ravel()[: logits.numel()]
    uniform = torch.from_numpy((words >> 8) / 2**24).view(logits.shape).clamp(min=2**-25)
    room = top_p - (shares.cumsum(-1) - shares) if top_p < 1 else torch.ones_like(shares)
    return logits / temperature - (-uniform.log()).log(), tokens, room


def sample(logits, seed, offset, **settings):
    scores, tokens, room = sampling_scores(logits, seed, offset, **settings)
    return tokens.gather(-1, scores.where(room > 0, -torch.inf).argmax(-1, keepdim=True))
