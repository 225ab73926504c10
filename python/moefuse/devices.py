"""Which kernels a device gets, and why."""

import ctypes
from dataclasses import dataclass
from numbers import Integral

import torch

from moefuse import _bridge, _library


@dataclass(frozen=True)
class DeviceReport:
    name: str
    kernels: str | None
    """"blas", "sm90", "sm80", or None if moefuse refuses tensors on this device."""
    reason: str


def describe_device(device: torch.device | str) -> DeviceReport:
    """The kernels that every call on `device` runs. There is no fallback behind them."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        return DeviceReport("", None, f"moefuse has no back end for {device.type} devices")

    report = _library.DeviceReport()
    _library.check(_library.library.moefuse_describe_device(_bridge.device_number(device), report))
    return DeviceReport(
        report.name.decode(), report.kernels.decode() or None, report.reason.decode()
    )


class force_portable_kernels:
    """Has Hopper run the kernels of all other GPUs, "sm80", on every thread.

    It takes effect at once. As a context, it ends with what was set before.
    """

    def __init__(self, enabled: bool = True) -> None:
        self._before: int = _library.library.moefuse_force_portable_kernels(int(enabled))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _library.library.moefuse_force_portable_kernels(self._before)


class reserve_sms:
    """Has Hopper's GEMMs, on every thread, leave at least `count` SMs to other kernels, such as
    those of a collective on another stream. No result changes a bit.

    It takes effect at once. As a context, it ends with what was set before.
    """

    def __init__(self, count: int) -> None:
        if not isinstance(count, Integral):
            raise TypeError(f"count: expected an int, got {count!r}")
        self._before: ctypes.c_int64 = ctypes.c_int64()
        _library.check(_library.library.moefuse_reserve_sms(count, self._before))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _library.library.moefuse_reserve_sms(self._before, None)
