"""Ways to read or write a tensor that no mode sees."""

import torch

negated = torch.jit.CompilationUnit("def f(x):\n return -x\n").f
tripled = torch.jit.CompilationUnit("def f(x):\n return x.mul_(3)\n").f


def in_extension(function, x):
    """As C++ calls an operator."""
    with torch._C.DisableTorchFunction():
        return function(x)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
