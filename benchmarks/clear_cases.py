"""The cases that clear lists, blocks, regions, tails and gradients."""

import numpy as np
import torch
from torch import Tensor, nn

import torch_fillops as fo

from .case import Call, Case, Workload, contenders, in_place_case, random_input, select_view, value_of

_LONGEST_COMPILED_LIST = 500


def _fill_many(workload: Workload, device: torch.device) -> Case:
    specs = [spec for spec in workload["args"]["tensors"] for _ in range(spec["count"])]
    bases, values = [random_input(spec, device) for spec in specs], [spec["value"] for spec in specs]
    views = [select_view(base, spec["region"]) for base, spec in zip(bases, specs, strict=True)]
    all_zero = not any(values)

    def reference(*views: Tensor) -> None:
        if all_zero:
            torch._foreach_zero_(list(views))
            return
        for view, value in zip(views, values, strict=True):
            view.fill_(value)

    def planned() -> Call:
        plan = fo.FillPlan()
        for view, value in zip(views, values, strict=True):
            plan.add(view, value)
        return plan.run

    calls = contenders(
        reference, views, ours=planned(), function=lambda: fo.fill_many_(views, 0 if all_zero else values)
    )
    if len(views) > _LONGEST_COMPILED_LIST:
        del calls["compiled"]
    return in_place_case(bases, sum(view.nbytes for view in views), calls, lambda: planned()())


def _zero_blocks(workload: Workload, device: torch.device) -> Case:
    args, dim = workload["args"], workload["args"]["block_dim"]
    caches = [random_input(workload, device) for _ in range(args["num_tensors"])]
    ids = torch.randperm(caches[0].shape[dim], device=device)[: args["num_ids"]]
    padded = nn.functional.pad(ids, (0, args.get("padded_to", len(ids)) - len(ids)), value=-1)

    def reference(*caches: Tensor) -> None:
        for cache in caches:
            cache.index_fill_(dim, ids, 0)

    plan = fo.BlockPlan(caches, dim=dim)
    calls = contenders(
        reference,
        [cache.view(torch.uint8) if cache.itemsize == 1 else cache for cache in caches],  # torch cannot index float8.
        ours=lambda: plan.run(padded),
        function=lambda: fo.fill_blocks_(caches, padded, dim=dim),
    )
    written = sum(cache.select(dim, 0).nbytes for cache in caches) * len(ids)
    return in_place_case(caches, written, calls, lambda: fo.BlockPlan(caches, dim=dim).run(padded))


def _masked_case(x: Tensor, mask: Tensor, value: float, ours: Call, new_plan: Call | None = None) -> Case:
    """torch is given its mask ready-made."""
    calls = contenders(lambda x: x.masked_fill_(mask, value), [x], ours=ours)
    return in_place_case([x], int(mask.sum()) * (x.nbytes // mask.numel()), calls, new_plan)


def _fill_tails(workload: Workload, device: torch.device) -> Case:
    x, args = random_input(workload, device), workload["args"]
    dim, value = args.get("dim", 1), value_of(args)
    if "lengths" in args:
        lengths = torch.tensor(args["lengths"], device=device)
    else:
        lengths = torch.randint(args["shortest"], x.shape[dim] + 1, x.shape[:1], device=device)
    mask = torch.arange(x.shape[dim], device=device) >= lengths[:, None]
    shape = [size if d in (0, dim) else 1 for d, size in enumerate(x.shape)]
    return _masked_case(x, mask.view(shape), value, lambda: fo.fill_tails_(x, lengths, value, dim=dim))


def _zero_regions(workload: Workload, device: torch.device) -> Case:
    """``count`` disjoint regions of 1 to ``longest`` positions, and one of ``huge``, at random places and shuffled."""
    x, args, generator = random_input(workload, device), workload["args"], np.random.default_rng(0)
    dim = args.get("dim")
    limit = x.numel() if dim is None else x.shape[dim]
    lengths = generator.integers(1, args["longest"] + 1, args["count"])
    if "huge" in args:
        lengths = np.insert(lengths, len(lengths) // 2, args["huge"])
    ends = np.sort(generator.integers(0, limit - lengths.sum() + 1, len(lengths))) + lengths.cumsum()
    pairs = generator.permutation(np.stack([ends - lengths, ends], axis=1))
    regions = torch.from_numpy(pairs).to(device)

    edges = torch.zeros(limit + 1, dtype=torch.int32, device=device)
    edges.index_add_(0, regions.flatten(), torch.tensor([1, -1], dtype=torch.int32, device=device).repeat(len(pairs)))
    shape = x.shape if dim is None else [size if d == dim else 1 for d, size in enumerate(x.shape)]
    mask = edges[:-1].cumsum(0, dtype=torch.int32).bool().view(shape)
    if args.get("on") != "host":
        return _masked_case(x, mask, 0, lambda: fo.zero_regions_(x, regions, dim=dim))

    def planned() -> Call:
        plan = fo.FillPlan()
        plan.add(x, regions=pairs, dim=dim)
        return plan.run

    return _masked_case(x, mask, 0, planned(), lambda: planned()())


def _gpt2(layers: int, width: int, vocabulary: int, positions: int) -> nn.Module:
    """The modules and parameters of GPT-2, since ``zero_grad`` must walk them all. It has no forward pass."""

    def block() -> nn.Module:
        attention = nn.Sequential(nn.Linear(width, 3 * width), nn.Linear(width, width), nn.Dropout(), nn.Dropout())
        mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.Linear(4 * width, width), nn.GELU(), nn.Dropout())
        return nn.Sequential(nn.LayerNorm(width), attention, nn.LayerNorm(width), mlp)

    tokens, head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary, bias=False)
    head.weight = tokens.weight
    blocks = nn.ModuleList(block() for _ in range(layers))
    return nn.Sequential(
        nn.Sequential(tokens, nn.Embedding(positions, width), nn.Dropout(), blocks, nn.LayerNorm(width)), head
    )


def _zero_grad(workload: Workload, device: torch.device) -> Case:
    args = workload["args"]
    with device:
        model = _gpt2(args["layers"], args["width"], args["vocabulary"], args["positions"])
    grads = [torch.randn_like(parameter) for parameter in model.parameters()]
    for parameter, grad in zip(model.parameters(), grads, strict=True):
        parameter.grad = grad
    owner = model if args["of"] == "module" else torch.optim.SGD(model.parameters())
    calls: dict[str, Call] = {"ours": lambda: fo.zero_grad(owner), "eager": lambda: torch._foreach_zero_(grads)}
    return in_place_case(grads, sum(grad.nbytes for grad in grads), calls)


BUILDERS = {
    "fill_many": _fill_many,
    "zero_blocks": _zero_blocks,
    "fill_tails": _fill_tails,
    "zero_regions": _zero_regions,
    "zero_grad": _zero_grad,
}
