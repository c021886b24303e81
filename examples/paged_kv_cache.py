"""A paged KV cache that clears its freed blocks, over all layers, in one launch inside a CUDA graph.

Run it with ``python examples/paged_kv_cache.py``. On a CPU the same step runs eagerly.
"""

import torch

import torch_fillops

LAYERS, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_SIZE = 4, 16, 8, 2, 16
MOST_FREED = 6
"""The blocks that one step can free. A graph has fixed shapes, so -1 pads the ids."""


class PagedCache:
    def __init__(self, device: str) -> None:
        shape = (2, BLOCKS, BLOCK_TOKENS, HEADS, HEAD_SIZE)  # Keys and values.
        self.layers = [torch.zeros(shape, dtype=torch.bfloat16, device=device) for _ in range(LAYERS)]
        self.free = list(range(BLOCKS))
        self.freed_ids = torch.full((MOST_FREED,), -1, dtype=torch.int32, device=device)
        self.plan = torch_fillops.BlockPlan(self.layers, dim=1)
        self.graph = None
        if device == "cuda":
            self.plan.run(self.freed_ids)  # A warm-up compiles the kernel and uploads the table. It clears nothing.
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.plan.run(self.freed_ids)  # A server would capture its decode step here too.

    def admit(self, tokens: int) -> list[int]:
        """Give a request its blocks, and write its keys and values into them."""
        blocks = [self.free.pop() for _ in range(-(-tokens // BLOCK_TOKENS))]
        for layer in self.layers:
            layer[:, blocks] = 1 + torch.rand_like(layer[:, blocks])
        return blocks

    def release(self, blocks: list[int]) -> None:
        """Clear a finished request's blocks, so that the next one cannot read them."""
        self.freed_ids.copy_(torch.tensor(blocks + [-1] * (MOST_FREED - len(blocks))))
        if self.graph is None:
            self.plan.run(self.freed_ids)
        else:
            self.graph.replay()
        self.free += blocks


def main() -> None:
    cache = PagedCache("cuda" if torch.cuda.is_available() else "cpu")
    requests = [cache.admit(tokens) for tokens in (20, 45, 7)]
    for tokens in (30, 9, 12):
        finished, expected = requests.pop(0), torch.stack(cache.layers)
        expected[:, :, finished] = 0
        cache.release(finished)
        torch.testing.assert_close(torch.stack(cache.layers), expected, rtol=0, atol=0)
        how = "eagerly" if cache.graph is None else "in a CUDA graph"
        print(f"blocks {finished} freed {how}: matches torch (backend: {torch_fillops.backend(cache.freed_ids)})")
        requests.append(cache.admit(tokens))


if __name__ == "__main__":
    main()
