"""Which kernels a device gets, and why."""

from dataclasses import dataclass

import torch

from moefuse import _bridge, _library


@dataclass(frozen=True)
class DeviceReport:
    name: str
    kernels: str | None
    """"blas", "sm90", or None if moefuse refuses tensors on this device."""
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
