"""Flash, memory-efficient and cuDNN attention, as plain matrix products.

The seed of the dropout mask travels to backward in the result that holds CUDA's random state.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LARGEST_SCORES = 2**24
"""In elements. Small inputs can imply an attention matrix that takes gigabytes."""


class _PlainAttention:
    """The forward pass, with what backward needs of it."""

    def __init__(self, given: dict[str, Any], seed: int, *, causal_from_end: bool = False) -> None:
        self.query, key, value = given["query"], given["key"], given["value"]
        if self.query.shape[:-1].numel() * key.shape[-2] > _LARGEST_SCORES:
            raise NotImplementedError
        self.groups = self.query.shape[1] // key.shape[1]
        self.key, self.value = (one.repeat_interleave(self.groups, 1) for one in (key, value))
        self.scale = self.query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
        scores = self.query @ self.key.mT * self.scale
        if given.get("attn_bias") is not None:
            scores += given["attn_bias"]
        if given["is_causal"]:
            rows, columns = scores.shape[-2:]
            diagonal = columns - rows if causal_from_end else 0
            seen = scores.new_ones(rows, columns, dtype=torch.bool).tril(diagonal)
            scores.masked_fill_(~seen, -torch.inf)
        self.logsumexp = scores.logsumexp(-1)
        # A query that may see no key gives zeros.
        self.weights = scores.softmax(-1).masked_fill_(self.logsumexp.isneginf()[..., None], 0)
        self.kept: Tensor | float = 1.0
        if dropout := given["dropout_p"]:
            generator = torch.Generator().manual_seed(seed)
            self.kept = torch.empty_like(scores).bernoulli_(1 - dropout, generator=generator)
            self.kept /= (1 - dropout) or 1

    def output(self) -> Tensor:
        return torch.matmul(self.weights * self.kept, self.value)

    def gradients(self, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of the query, the key, the value and the bias."""
        of_weights = grad @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_key = of_scores.mT @ self.query * self.scale
        of_value = (self.weights * self.kept).mT @ grad
        of_key, of_value = (
            one.unflatten(1, (-1, self.groups)).sum(2) for one in (of_key, of_value)
        )
        return of_scores @ self.key * self.scale, of_key, of_value, of_scores


def _saved_seed(given: dict[str, Any]) -> int:
    return int(given["philox_seed"].flatten()[0].item()) if given["dropout_p"] else 0


def flash(**given: Any) -> tuple[object, ...]:
    seed = given["generator"].initial_seed()
    attention = _PlainAttention(given, seed, causal_from_end=True)
    return attention.output(), attention.logsumexp, 0, 0, None, None, seed, 0, None


def flash_backward(grad_out: Tensor, **given: Any) -> tuple[Tensor, ...]:
    return _PlainAttention(given, _saved_seed(given), causal_from_end=True).gradients(grad_out)[:3]


def cudnn(**given: Any) -> tuple[object, ...]:
    attention = _PlainAttention(given, seed := given["generator"].initial_seed())
    return attention.output(), attention.logsumexp, 0, 0, None, None, seed, 0, None


def cudnn_backward(grad_out: Tensor, **given: Any) -> tuple[Tensor, ...]:
    return _PlainAttention(given, _saved_seed(given)).gradients(grad_out)[:3]


def efficient(**given: Any) -> tuple[object, ...]:
    attention = _PlainAttention(given, seed := given["generator"].initial_seed())
    padding = -attention.logsumexp.shape[-1] % 32
    logsumexp = torch.nn.functional.pad(attention.logsumexp, (0, padding), value=torch.inf)
    return attention.output(), logsumexp, seed, 0


def efficient_backward(grad_out_: Tensor, **given: Any) -> tuple[Tensor, ...]:
    return _PlainAttention(given, _saved_seed(given)).gradients(grad_out_)


EQUIVALENTS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
}
