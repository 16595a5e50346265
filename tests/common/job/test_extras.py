"""Without an extra, the error says how to install it from the source, never from an index."""

import sys
import types

import pytest

import blindsum
from blindsum.jobs.tensorboard import with_events
from blindsum_client.executors.pytorch.yolo import library
from blindsum_common.errors import InputError
from blindsum_server.storage import postgres
from support.studies import classifier_study


def simulate(folder, **given):
    blindsum.simulate(*classifier_study(folder, "abc"), folder / "out", quiet=True, **given)


USES = {
    "ray": ("ray", lambda folder: simulate(folder, engine="ray")),
    "homomorphic": (
        "blindsum_common.secagg.protocols.homomorphic",
        lambda folder: simulate(folder, overrides={"aggregation.protocol": "homomorphic"}),
    ),
    "tensorboard": ("tensorboardX", lambda folder: next(with_events([], folder))),
    "postgres": ("psycopg", lambda folder: postgres.connect("postgresql://a@127.0.0.1/b")),
}


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_is_named_with_its_remedy(tmp_path, monkeypatch, extra):
    module, use = USES[extra]
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(blindsum.InputError, match=rf"source folder.*pip install '\.\[{extra}\]'"):
        use(tmp_path)


def test_a_missing_system_library_is_not_blamed_on_the_extra(monkeypatch):
    def fail(name):
        raise ImportError("libGL.so.1: cannot open shared object file: No such file or directory")

    monkeypatch.setattr(library, "_switch_off", lambda: None)
    monkeypatch.setattr(library, "importlib", types.SimpleNamespace(import_module=fail))
    with pytest.raises(InputError, match="apt-get install libgl1"):
        library.ultralytics("nn.tasks")
