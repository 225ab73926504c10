"""Which kernels a device gets, and why."""

from dataclasses import dataclass

import torch

from moefuse import _library


@dataclass(frozen=True)
class DeviceReport:
    name: str
    kernels: str | None
    """"blas", "sm90", or None if moefuse refuses tensors on this device."""
    reason: str


def describe_device(device: torch.device | str) -> DeviceReport:
    """The kernels that every call on `device` runs. There is no fallback behind them."""
    device = torch.device(device)
    if device.type == "cpu":
        number = _library.CPU
    elif device.type != "cuda":
        return DeviceReport("", None, f"moefuse has no back end for {device.type} devices")
    elif device.index is None and torch.cuda.is_available():
        number = torch.cuda.current_device()
    else:
        number = device.index or 0

    report = _library.DeviceReport()
    _library.check(_library.library.moefuse_describe_device(number, report))
    return DeviceReport(
        report.name.decode(), report.kernels.decode() or None, report.reason.decode()
    )
