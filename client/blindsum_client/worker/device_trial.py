"""Trying a site's device in a process of its own, so that the caller needs no torch."""

import subprocess
import sys

from blindsum_client.executors.interface import DeviceReport
from blindsum_common.errors import InputError

_COMMAND = sys.executable, "-P", "-m", "blindsum_client.executors.pytorch.model.device"
_SECONDS = 300


def try_device(setting: str) -> DeviceReport:
    """Say what a policy's `device` comes to. Raises InputError if it names one that fails."""
    if setting == "cpu":
        return DeviceReport(text="cpu, as the policy says")
    try:
        done = subprocess.run([*_COMMAND, setting], capture_output=True, timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        raise _untried(setting, f"torch gave no answer in {_SECONDS} s") from None
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise _untried(setting, last or f"torch ended with status {done.returncode}")
    report = DeviceReport.model_validate_json(done.stdout.splitlines()[-1])
    if report.failed and setting != "auto":
        raise InputError(report.text)
    return report


def _untried(setting: str, cause: str) -> InputError:
    return InputError(
        f'device = "{setting}" cannot be tried: {cause}. Repair torch and the GPU\'s driver, or '
        'set `device` to "cpu" in policy.toml.'
    )
