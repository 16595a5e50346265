"""An ID matches itself however a table stores it, and never matches another."""

import uuid
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from blake3 import blake3
from safetensors.numpy import save_file

from blindsum_client.executors.interface import WorkError
from blindsum_client.executors.pytorch.split.ids import digests
from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Budget, Dataset
from blindsum_client.vertical.labels import LabelStore, LabelTerms
from blindsum_common.job.load import load_job
from blindsum_common.tabular.settling.settle import load_rows
from blindsum_common.tasks.table import TableTask
from support.clinic import as_workbook, save
from support.studies import vertical_study

TASK = TableTask(target="y", classes=[0, 1], columns={"x": {"min": 0, "max": 9}})
NUMBERS = [0, 7, 120, 100_000, 12_345_678_901, 10**15, 2**53 - 1]
UUIDS = [uuid.uuid5(uuid.NAMESPACE_OID, str(n)) for n in range(50)] + [uuid.UUID(int=ord("J"))]
BYTES = [it.bytes for it in UUIDS]


def matched_by(folder, ids):
    """What stands for each ID in the matching. An Arrow array is saved as Parquet."""
    if isinstance(ids, pa.Array):
        pq.write_table(pa.table({"id": ids, "x": [1] * len(ids)}), path := folder / "parquet")
    else:
        path = save(
            folder, ids if isinstance(ids, bytes) else [["id", "x"], *([i, 1] for i in ids)]
        )
    rows = load_rows(path, TASK, person="id", need_target=False, keep_ids=True)
    return digests(rows.ids, "id")[:, :32].tolist()


STORED = {
    "doubles": (pa.array(map(float, NUMBERS)), NUMBERS),
    "coded doubles": (pa.array(map(float, NUMBERS)).dictionary_encode(), NUMBERS),
    "singles": (pa.array([7, 2**24 - 1], pa.float32()), [7, 2**24 - 1]),
    "doubles with a fraction": (pa.array([1.234, 1.5]), ["1.234", "1.5"]),
    "decimals": (pa.array([*NUMBERS, 10**30 + 1], pa.decimal128(38)), [*NUMBERS, 10**30 + 1]),
    "decimals of scale 3": (pa.array(map(Decimal, NUMBERS), pa.decimal128(20, 3)), NUMBERS),
    "decimals of scale 18": (pa.array(map(Decimal, NUMBERS), pa.decimal128(38, 18)), NUMBERS),
    "decimals, written out": (pa.array([Decimal("7.00"), Decimal("7.50")]), ["7.00", "7.50"]),
    "UUIDs": (pa.array(BYTES, pa.uuid()), UUIDS),
    "16 bytes": (pa.array(BYTES, pa.binary(16)), [f"{{{it}}}".upper() for it in UUIDS]),
    "any bytes": (pa.array(BYTES, pa.binary()), [it.hex for it in UUIDS]),
    "16 letters": (pa.array([b"customer-0000001"], pa.binary(16)), ["customer-0000001"]),
    "as R writes them": (["1e+05", "1.2345678901e+10"], [100_000, 12_345_678_901]),
}


@pytest.mark.parametrize("name", STORED)
def test_stored_ids_match_the_same_ids_in_a_csv(tmp_path, name):
    stored, written = STORED[name]
    assert matched_by(tmp_path, stored) == matched_by(tmp_path, written)


ROUNDED = {
    "a double": pa.array([1.0, float(2**53 + 1)]),
    "a single": pa.array([1.0, float(2**24 + 1)], pa.float32()),
    "a sheet's number": as_workbook(data=[["id", "x"], [1, 1], [1234567890123450, 1]]),
    "as Excel writes it": [1, "1.23457E+11"],
    "as pandas writes it": [1, "9007199254740992.0"],
}


@pytest.mark.parametrize("name", ROUNDED)
def test_an_id_that_may_have_lost_digits_is_an_error(tmp_path, name):
    with pytest.raises(WorkError, match=r"too long to be exact in 1 row, .* data row 2"):
        matched_by(tmp_path, ROUNDED[name])


def test_ids_that_only_look_like_one_number_stay_apart(tmp_path):
    found = matched_by(tmp_path, ["12e3", "12000", "1.1", "1.10", str(2**53), str(2**53 + 1)])
    assert len({*map(bytes, found)}) == 6


def test_labels_that_version_1_randomised_are_not_drawn_again(tmp_path):
    job = load_job(vertical_study(tmp_path)[0], {"privacy.label_epsilon": 0.1})
    budget = Budget(Dataset("customers", None, None, None, 10, 1e-4), [], [], on_hold=False)
    hashed = [blake3(bytes([number])).hexdigest(16) for number in range(200)]  # Like UUIDs.
    stored = np.frombuffer(b"".join(blake3(it.encode()).digest() for it in hashed), np.uint8)
    answers = np.arange(200.0) % 2
    terms = LabelTerms.of(job.vertical, 0.1).model_copy(update={"version": 1})
    path = tmp_path / f"{b'customers'.hex()}.safetensors"
    save_file({"ids": stored, "labels": answers}, path, {"terms": terms.model_dump_json()})

    def labels(ids):
        table = digests(ids, "id")
        keys = table[:, :32].copy().view("V32")[:, 0], table[:, 40:].copy().view("<u8")[:, 0]
        store = LabelStore(tmp_path, budget)
        return store.labels_for(job, job.vertical, *keys, np.zeros(len(ids))).tolist()

    assert labels([it.upper() for it in hashed[:50]]) == answers[:50].tolist()
    assert labels(hashed) == answers.tolist()
    with pytest.raises(RefusalError, match="under other IDs"):
        labels(["7", "8"])
