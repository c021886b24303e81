"""Modules for the pad and the norms. The norms take torch's arguments, and load the state dicts of torch's modules."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, SupportsIndex, TypedDict

import torch
from torch import Tensor

from ._compat.modules import BatchNormBase, InstanceNormBase
from ._core.arguments import Value, as_int, as_ints, as_value, check_tensor
from ._core.storage import Device
from ._norms import functions
from ._norms.activations import check_activation
from ._norms.functions import ActArg, Widths, as_act_arg
from ._pad.pad import FLAT_WIDTHS, Modes, mode_names
from ._pad.pad import pad as pad_tensor
from .errors import ArgumentError
from .geometry.pad import parse_borders

__all__ = ["BatchNorm", "ChannelNorm", "GroupNorm", "InstanceNorm", "Pad"]


class Pad(torch.nn.Module):
    """``torch_fillops.pad`` as a module, for any rank. A tensor ``value`` moves with it, and a parameter is trained.

    >>> Pad((1, 1), "reflect")(torch.tensor([1, 2, 3]))
    tensor([2, 1, 2, 3, 2])
    """

    def __init__(self, pad: Sequence[SupportsIndex], mode: Modes = "constant", value: Value | None = None) -> None:
        super().__init__()
        self.pad, self.mode = _checked_pad(pad, mode), mode
        if isinstance(value, Tensor) and not isinstance(value, torch.nn.Parameter):
            self.register_buffer("value", value, persistent=False)
        else:
            self.value = None if value is None else as_value(value)

    def forward(self, input: Tensor, prefix: Tensor | None = None) -> Tensor:
        return pad_tensor(input, self.pad, self.mode, self.value, prefix=prefix)

    def extra_repr(self) -> str:
        return f"{self.pad}, mode={self.mode!r}, value={self.value}"


class _Epilogue(TypedDict, total=False):
    act: str | None
    act_arg: ActArg
    pad: Widths
    pad_mode: Modes
    prefix: Tensor | None
    input_bias: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    residual: Tensor | None


class _WithEpilogue(torch.nn.Module):
    """The steps around a norm. The activation and the pad belong to the module, and the tensors to each call.

    A tensor ``act_arg`` moves with the module, and a parameter is trained.
    """

    act_arg: Tensor | float | None

    def _set_epilogue(self, act: str | None, act_arg: ActArg, pad: Widths, pad_mode: Modes) -> None:
        check_activation(act, act_arg is not None)
        self.act, self.pad, self.pad_mode = act, None if pad is None else _checked_pad(pad, pad_mode), pad_mode
        if isinstance(act_arg, Tensor) and not isinstance(act_arg, torch.nn.Parameter):
            self.register_buffer("act_arg", act_arg, persistent=False)
        else:
            self.act_arg = as_act_arg(act_arg)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A module that was pickled without an ``act_arg`` has none."""
        super().__setstate__(state)
        if not hasattr(self, "act_arg"):
            self.act_arg = None

    def _epilogue(
        self,
        prefix: Tensor | None,
        input_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> _Epilogue:
        return {
            "act": self.act,
            "act_arg": self.act_arg,
            "pad": self.pad,
            "pad_mode": self.pad_mode,
            "prefix": prefix,
            "input_bias": input_bias,
            "scale": scale,
            "shift": shift,
            "residual": residual,
        }

    def _epilogue_repr(self) -> str:
        text = "" if self.act is None else f", act={self.act!r}"
        if self.act_arg is not None:
            text += f", act_arg={list(self.act_arg.shape) if isinstance(self.act_arg, Tensor) else self.act_arg}"
        return text if self.pad is None else f"{text}, pad={self.pad}, pad_mode={self.pad_mode!r}"

    def extra_repr(self) -> str:
        return super().extra_repr() + self._epilogue_repr()

    def _keep_bias(self, bias: bool) -> None:
        """torch's norms take this argument only in its later releases."""
        if not bias:
            self.register_parameter("bias", None)


class GroupNorm(_WithEpilogue, torch.nn.GroupNorm):
    """``torch.nn.GroupNorm``, with the options and the epilogue of ``torch_fillops.group_norm``.

    >>> norm = GroupNorm(2, 4, act="silu", pad=(1, 1), pad_mode="replicate")
    >>> norm.load_state_dict(torch.nn.GroupNorm(2, 4).state_dict())
    <All keys matched successfully>
    >>> norm(torch.randn(3, 4, 5)).shape
    torch.Size([3, 4, 7])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        strided: bool = False,
        per_frame: bool = False,
        act: str | None = None,
        act_arg: ActArg = None,
        pad: Widths = None,
        pad_mode: Modes = "constant",
    ) -> None:
        if num_groups < 1:
            raise ValueError(f"num_groups must be a positive integer, got {num_groups}")
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.strided, self.per_frame = strided, per_frame
        self._keep_bias(bias)
        self._set_epilogue(act, act_arg, pad, pad_mode)

    def reset_parameters(self) -> None:
        _reset_affine(self)

    def forward(
        self,
        input: Tensor,
        prefix: Tensor | None = None,
        *,
        input_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        epilogue = self._epilogue(prefix, input_bias, scale, shift, residual)
        groups, strided, per_frame = self.num_groups, self.strided, self.per_frame
        return functions.group_norm(
            input, groups, self.weight, self.bias, self.eps, strided=strided, per_frame=per_frame, **epilogue
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + ", strided=True" * self.strided + ", per_frame=True" * self.per_frame


class BatchNorm(_WithEpilogue, BatchNormBase):
    """``torch.nn.BatchNorm1d``, ``2d`` and ``3d`` in one, with the epilogue of ``torch_fillops.batch_norm``.

    >>> norm = BatchNorm(1, momentum=1, act="relu")
    >>> norm(torch.tensor([[1.0], [3.0]])).round().tolist(), norm.running_var
    ([[0.0], [1.0]], tensor([2.]))
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        act: str | None = None,
        act_arg: ActArg = None,
        pad: Widths = None,
        pad_mode: Modes = "constant",
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self._keep_bias(bias)
        self._set_epilogue(act, act_arg, pad, pad_mode)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        _reset_affine(self)

    def named_children(self) -> Iterator[tuple[str, torch.nn.Module]]:
        """Refuse a conversion to ``SyncBatchNorm`` that would drop the epilogue.

        The converter reads the attributes of torch's batch norm, and this is the only method of ours that it calls.
        """
        if (self.act or self.pad) and sys._getframe(1).f_code.co_name == "convert_sync_batchnorm":
            raise ArgumentError(
                f"SyncBatchNorm has no epilogue, so converting would lose act={self.act!r} and pad={self.pad}: "
                "build the BatchNorm without them, and put them in modules after it"
            )
        return super().named_children()

    def forward(
        self,
        input: Tensor,
        prefix: Tensor | None = None,
        *,
        input_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        mean, var, momentum, batches = self.running_mean, self.running_var, self.momentum, None
        if self.training and self.track_running_stats:
            batches = self.num_batches_tracked
        elif self.training:
            mean = var = None
        if momentum is None:  # The plain average of all batches.
            momentum = 0.0 if batches is None else 1 / (float(batches) + 1)
        training = self.training or (mean is None and var is None)
        epilogue = self._epilogue(prefix, input_bias, scale, shift, residual)
        result = functions.batch_norm(
            input, mean, var, self.weight, self.bias, training, momentum, self.eps, **epilogue
        )
        if batches is not None:  # Last, so that a refused input counts for nothing.
            batches.add_(1)
        return result


class InstanceNorm(_WithEpilogue, InstanceNormBase):
    """``torch.nn.InstanceNorm1d``, ``2d`` and ``3d`` in one, with the epilogue of ``torch_fillops.instance_norm``.

    Inputs are ``[B, C, *F]``. With ``spatial_dims``, the rank of ``F``, they may also be ``[C, *F]``.

    >>> InstanceNorm(2, eps=0, spatial_dims=1)(torch.tensor([[1.0, 3.0], [10.0, 50.0]]))
    tensor([[-1.,  1.],
            [-1.,  1.]])
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        spatial_dims: int | None = None,
        act: str | None = None,
        act_arg: ActArg = None,
        pad: Widths = None,
        pad_mode: Modes = "constant",
    ) -> None:
        if spatial_dims is not None and as_int(spatial_dims, "spatial_dims") < 1:
            raise ValueError(f"spatial_dims must be None or a positive integer, got {spatial_dims}")
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.spatial_dims = spatial_dims
        self._keep_bias(bias)
        self._set_epilogue(act, act_arg, pad, pad_mode)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        _reset_affine(self)

    def forward(
        self,
        input: Tensor,
        prefix: Tensor | None = None,
        *,
        input_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        check_tensor(input)
        rank, field = input.dim(), self.spatial_dims
        if field is None or rank == field + 2:
            return self._normalize(input, self._epilogue(prefix, input_bias, scale, shift, residual))
        if rank != field + 1:
            raise ValueError(f"input must have {field + 1} or {field + 2} dims, got the shape {tuple(input.shape)}")
        parse_borders(rank, self.pad or (), "constant")
        # A vector has one number for each channel. Tensors of the input's rank get its batch dim.
        batched = (
            t if t is None or t.dim() < 2 else t.unsqueeze(0) for t in (prefix, input_bias, scale, shift, residual)
        )
        epilogue = self._epilogue(*batched)
        return self._normalize(input.unsqueeze(0), epilogue).squeeze(0)

    def _normalize(self, input: Tensor, epilogue: _Epilogue) -> Tensor:
        if not self.affine and input.dim() > 1 and input.shape[1] != self.num_features:
            warnings.warn(f"input has {input.shape[1]} channels, but num_features is {self.num_features}", stacklevel=2)
        tensors = (input, self.running_mean, self.running_var, self.weight, self.bias)
        use_input_stats = self.training or not self.track_running_stats
        return functions.instance_norm(*tensors, use_input_stats, self.momentum or 0.0, self.eps, **epilogue)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.spatial_dims is None else f", spatial_dims={self.spatial_dims}")


class ChannelNorm(_WithEpilogue):
    """``torch_fillops.channel_norm`` as a module: an RMS norm over dim 1, or a layer norm with ``center``.

    It loads the state dict of ``torch.nn.RMSNorm(num_channels)``, or with ``bias`` that of ``LayerNorm``.

    >>> ChannelNorm(2, eps=0, affine=False)(torch.tensor([[1.0, 7.0]]))
    tensor([[0.2000, 1.4000]])
    """

    weight: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = False,
        center: bool = False,
        act: str | None = None,
        act_arg: ActArg = None,
        pad: Widths = None,
        pad_mode: Modes = "constant",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_channels, self.eps, self.affine, self.center = num_channels, eps, affine, center
        for name, present in (("weight", affine), ("bias", affine and bias)):
            numbers = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(numbers) if present else None)
        self._set_epilogue(act, act_arg, pad, pad_mode)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        _reset_affine(self)

    def forward(
        self,
        input: Tensor,
        prefix: Tensor | None = None,
        *,
        input_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return functions.channel_norm(
            input,
            self.weight,
            self.bias,
            self.eps,
            center=self.center,
            **self._epilogue(prefix, input_bias, scale, shift, residual),
        )

    def extra_repr(self) -> str:
        options = f"eps={self.eps}, affine={self.affine}, bias={self.bias is not None}, center={self.center}"
        return f"{self.num_channels}, {options}{self._epilogue_repr()}"


def _checked_pad(pad: Sequence[SupportsIndex], mode: Modes) -> tuple[int, ...]:
    widths = as_ints(pad, "pad", FLAT_WIDTHS)
    parse_borders((len(widths) + 1) // 2, widths, ",".join(mode_names(mode)))
    return widths


def _reset_affine(module: torch.nn.Module) -> None:
    for parameter, value in ((module.weight, 1), (module.bias, 0)):
        if isinstance(parameter, Tensor):
            torch.nn.init.constant_(parameter, value)
