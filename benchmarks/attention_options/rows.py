"""The workloads. Each has the heads and lengths of the model in its comment."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Row:
    batch: int
    heads: int
    kv_heads: int
    keys: int
    head_size: int
    queries: int = 0  # if they are fewer than the keys; they are then the last of each sequence
    value_size: int = 0  # if the values are the first columns of the keys
    dtype: str = "bfloat16"
    trains: bool = True
    causal: bool = False
    window: int | None = None
    dropout: float = 0.0
    cap: float = 0.0
    has_bias: bool = False  # a learned one for each head, which gets a gradient
    mask: Literal["padding", "causal", None] = None  # every contender is given it as a tensor
    documents: int = 0  # packed into each sequence
    page: int = 0

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward", "backward")[: 1 + self.trains]

    @property
    def scale(self) -> float:
        return self.head_size**-0.5

    def shrunk(self) -> "Row":
        """The same options at sizes that only test the benchmark."""
        return replace(
            self,
            batch=2,
            heads=4,
            kv_heads=max(1, 4 * self.kv_heads // self.heads),
            keys=48,
            head_size=32,
            queries=min(self.queries, 8),
            value_size=min(self.value_size, 16),
            window=self.window and 8,
            page=min(self.page, 16),
        )


ROWS = {
    "dropout": Row(16, 12, 12, 1024, 64, causal=True, dropout=0.1),  # GPT-2
    "dense_bias": Row(16, 16, 16, 1024, 64, has_bias=True),  # T5-large
    "padding_mask": Row(64, 12, 12, 512, 64, mask="padding"),  # BERT-base
    "causal_tensor": Row(4, 32, 8, 2048, 128, mask="causal"),  # Llama 3 8B
    "causal_setter": Row(4, 32, 8, 2048, 128, causal=True),
    "packed_documents": Row(4, 32, 8, 4096, 128, causal=True, documents=6),
    "sliding_window": Row(1, 32, 16, 8192, 128, causal=True, window=1024),  # Gemma 3 27B
    "tanh_cap": Row(1, 32, 16, 4096, 128, causal=True, cap=50.0),  # Gemma 2 27B
    "windows_of_49": Row(512, 12, 12, 49, 32, has_bias=True),  # Swin-T's third stage, on 128 images
    "paged_prefill": Row(8, 32, 8, 4096, 128, queries=512, trains=False, causal=True, page=64),  # Llama 3 8B
    "latent_decoding": Row(32, 128, 1, 4096, 576, queries=1, value_size=512, trains=False),  # DeepSeek-V3
    "tf32": Row(4, 20, 20, 1500, 64, dtype="tfloat32"),  # Whisper large's encoder
}
