"""Several residual streams side by side, f32 [rows, streams * width]: hyper-connections and the n-gram gate."""

import numpy as np

from strata.cpu.arithmetic import Array, binade, f32, fixed, normalize, peak, sigmoid, silu, unfixed


def _apart(x: Array, streams: int) -> Array:
    return x.reshape(len(x), streams, -1)


def inject(x: Array | None, y: Array, low: Array | None, streams: int) -> Array:
    """Add y to each stream, times 2 sigmoid(logit / streams); low's last columns are the logits. Or start each as y."""
    if x is None or low is None:
        return np.tile(y, streams)
    weights = f32(2) * sigmoid(low[:, -streams:, None] * f32(1 / streams))
    return np.asarray(_apart(x, streams) + weights * y[:, None]).reshape(x.shape)


def stream_norm(x: Array, gains: Array, epsilon: float, streams: int) -> Array:
    return normalize(_apart(x, streams), gains.reshape(streams, -1), epsilon).reshape(x.shape)


def squeeze(low: Array, rank: int, streams: int) -> Array:
    return silu(low[:, :rank] * f32(1 / streams))


def merge(x: Array, logits: Array, streams: int) -> Array:
    """The mean of sigmoid(logits) * x over the streams. Order: from +0, add streams 0, 1, ..."""
    total = np.zeros((len(x), x.shape[1] // streams), f32)
    for part in _apart(sigmoid(logits) * x, streams).swapaxes(0, 1):
        total += part
    return np.asarray(total * f32(1 / streams))


def match(keys: Array, queries: Array, value: Array) -> Array:
    """The value in each stream, times the sigmoid of the signed root of that stream's key . query / sqrt(width)."""
    width = value.shape[1]
    products = _apart(keys * queries, keys.shape[1] // width)
    unit = binade(peak(products))
    score = unfixed(fixed(products * (f32(1) / unit)).sum(axis=-1, keepdims=True)) * unit / np.sqrt(f32(width))
    root = np.sqrt(np.maximum(np.abs(score), f32(1e-6))) * np.sign(score)
    return np.asarray(sigmoid(root) * value[:, None]).reshape(keys.shape)
