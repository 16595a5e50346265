from collections.abc import Iterator

import pytest
import torch

from support.rig import Rig


@pytest.fixture(autouse=True)
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def rig(tmp_path) -> Rig:
    return Rig(tmp_path)
