"""Choosing the device that a torch task runs on, by trying it.

Run as a program, it tries the device that its argument names, and prints a `DeviceReport`.
"""

import sys

import torch

from blindsum_client.executors.failures import summary
from blindsum_client.executors.interface import DeviceReport, WorkError

_CPU = torch.device("cpu")


def choose_device(setting: str) -> tuple[torch.device, DeviceReport]:
    """Return the device for a policy's `device`, and why. One that is named must work."""
    if setting == "cpu":
        return _CPU, DeviceReport(text="cpu, as the policy says")
    if setting == "auto" and not torch.cuda.is_available():
        return _CPU, DeviceReport(text=f"cpu, since {_why_no_gpu()}")
    device = torch.device("cuda", int(setting.partition(":")[2] or 0))
    try:
        name = _try_gpu(device)
    except Exception as error:  # Torch raises several kinds, AssertionError among them.
        cause = summary(error).partition("\n")[0].rstrip(".")
        remedy = "Install a build of torch and a driver that support the GPU, or change `device`"
        if setting != "auto":
            message = f'device = "{setting}" does not work: {cause}. {remedy} in policy.toml.'
            raise WorkError("crash", message) from None
        text = f'cpu, since {device} does not work: {cause}. {remedy} to "cpu" in policy.toml.'
        return _CPU, DeviceReport(text=text, failed=True)
    why = "which passed a trial" if setting == "auto" else "as the policy says"
    return device, DeviceReport(text=f"{device} ({name}), {why}")


def _why_no_gpu() -> str:
    if torch.backends.cuda.is_built():
        return f"torch {torch.__version__} finds no GPU"
    return f"torch {torch.__version__} is built without CUDA"


def _try_gpu(device: torch.device) -> str:
    """Make a GPU the current one, run kernels on it, and return its name.

    Torch calls a GPU available even if it has no kernels for it.
    """
    if not torch.cuda.is_available():
        raise WorkError("crash", _why_no_gpu())
    if device.index >= (count := torch.cuda.device_count()):
        raise WorkError("crash", f"the last GPU that torch finds is cuda:{count - 1}")
    torch.cuda.set_device(device)
    ones = torch.ones(2, 2, device=device)
    (ones @ ones).double().sum().item()  # Kernels run in the background, until a value is read.
    return str(torch.cuda.get_device_name(device))


if __name__ == "__main__":
    try:
        report = choose_device(sys.argv[1])[1]
    except WorkError as refusal:
        report = DeviceReport(text=str(refusal), failed=True)
    sys.stdout.buffer.write(report.model_dump_json().encode())
