"""Fuzz targets for the files that people hand to Blindsum: jobs, invites and tables."""

import base64
import datetime
import functools
import gzip
import io
import json
import tempfile
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from blindsum_client.connection.joining import read_invite
from blindsum_common.job.load import idle_settings, load_job, parse_overrides
from blindsum_common.job.spec import Job
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.reading.expressions.program import Program
from blindsum_common.tabular.reading.expressions.reader import ExpressionReader
from blindsum_common.tabular.reading.form import Form, FormOptions
from blindsum_common.tabular.reading.report import describe_fit
from blindsum_common.tabular.settling.settle import load_rows
from support.clinic import HEADER, ROOT, ROWS, as_text, as_workbook, task_of
from support.studies import TABLE_JOB

_SCRATCH = tempfile.TemporaryDirectory(prefix="blindsum-fuzz-")
_TASK = task_of()

PYTHON_JOB = """
name = "custom"
dataset = "images"
sites = ["a", "b", "c"]
wait = 5
seed = 1
[task]
kind = "python"
entry = "task.py:Mine"
options = { width = 3, sizes = [1, 2.5], deep = { name = "x" } }
metrics = { dice = { min = 0, max = 1, better = "higher" } }
[training]
algorithm = "fedprox"
rounds = 6
participation = 0.5
validation = 0.1
evaluate_every = 2
patience = 2
local_steps = 4
batch_size = 8
[privacy]
unit = "site"
noise_multiplier = 1.0
clip = 2.0
clip_quantile = 0.5
colluders = 1
[aggregation]
min_sites = 3
max_weight = 0.5
"""


def saved(data: bytes) -> Path:
    path = Path(_SCRATCH.name, "input")
    path.write_bytes(data)
    return path


def job(data: bytes) -> None:
    """A job file, and then its `--set` arguments, each after the word itself."""
    text, *settings = data.split(b" --set ")
    overrides = parse_overrides(setting.decode(errors="surrogateescape") for setting in settings)
    loaded = load_job(saved(text), overrides)
    idle_settings(loaded)
    # This is how it travels, and sites must read the same job.
    assert Job.model_validate(json.loads(loaded.model_dump_json())).name == loaded.name


def job_seeds() -> list[bytes]:
    return [
        TABLE_JOB.encode(),
        TABLE_JOB.encode("utf-16"),
        TABLE_JOB.encode() + b' --set training.rounds=5 --set name=x --set task.missing=["?", 9]',
        PYTHON_JOB.encode(),
        PYTHON_JOB.encode() + b" --set privacy.epsilon=2 --set task.options.width=4",
        (ROOT / "examples" / "stroke" / "job.toml").read_bytes(),
    ]


def expression(data: bytes) -> None:
    """An expression that is accepted must run on any cells."""
    task = {"target": "y", "classes": [0, 1], "columns": {"made": {"min": 0, "max": 1}}}
    derive = {"made": data.decode(errors="replace")}
    raw = {"name": "fuzz", "dataset": "any", "task": task, "data": {"derive": derive}}
    program = Program.of(validate(Job, raw, "job").schema_at(""))
    form = Form(format="delimited", dates=dict.fromkeys(program.sources, "empty"))
    cells = ["", "0", "-1e99", "I63.9", "2020-02-29", "9999-12-31", "\u00df" * 99]
    ExpressionReader(program, form).read(dict.fromkeys(program.sources, cells), len(cells))


def expression_seeds() -> list[bytes]:
    return [
        b"CASE WHEN a LIKE 'I6_%' OR LEFT(b, 3) IN ('250', 1) THEN LN(\"c d\" + 1) ELSE -2.5 END",
        b"DATE_DIFF('month', a, b + INTERVAL 1 YEAR) / EXTRACT(DOY FROM DATE '2020-01-31')",
        b"NOT COALESCE(a, NULLIF(b, 9)) BETWEEN 1 AND ROUND(c % 2, 1) AND d IS NOT NULL",
    ]


_PEM_LABELS = {"authority": "CERTIFICATE", "certificate": "CERTIFICATE", "key": "PRIVATE KEY"}


@functools.cache
def _invite_parts() -> dict[str, bytes]:
    key = ec.derive_private_key(2**200 + 1, ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fuzz")])
    life = datetime.datetime(2020, 1, 1), datetime.datetime(2999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, *life)
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
    private = key.private_bytes(
        serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return {"authority": certificate, "certificate": certificate, "key": private}


def _invite_of(parts: dict[str, bytes]) -> bytes:
    fields = {"version": 1, "address": "fl.example.org:8443", "expires": "2999-01-01T00:00:00Z"}
    for name, label in _PEM_LABELS.items():
        body = base64.encodebytes(parts[name]).decode()
        fields[name] = f"-----BEGIN {label}-----\n{body}-----END {label}-----\n"
    return json.dumps(fields).encode()


def invite(data: bytes) -> None:
    """A whole file; or a field's name, a colon, and the DER to put in a sound invite."""
    field, _, der = data.partition(b":")
    if (name := field.decode(errors="replace")) in _PEM_LABELS:
        data = _invite_of(_invite_parts() | {name: der})
    read_invite(saved(data))


def invite_seeds() -> list[bytes]:
    parts = _invite_parts()
    return [_invite_of(parts), *(name.encode() + b":" + der for name, der in parts.items())]


def table(data: bytes) -> None:
    """A file of any format. After `--columns `, it is read as one without a header."""
    content = data.removeprefix(b"--columns ")
    columns = None if content == data else HEADER
    rows = load_rows(saved(content), _TASK, person="id", options=FormOptions(columns))
    assert len(rows.values) == len(rows.persons) == len(rows)
    assert all(f.usable + f.missing + f.unknown == len(rows) for f in rows.fits.values())
    describe_fit(rows, _TASK)


def table_seeds() -> list[bytes]:
    dressed = ["p4", "(7)", "1.234,5", "$12,500.00", "'f", '="2"', "Home", "two\nlines"]
    rows = [HEADER, *ROWS, dressed]
    return [
        *(as_text(rows, delimiter=separator).encode() for separator in ",;\t|"),
        ("sep=;\nExport of 2020\n\n" + as_text(rows, delimiter=";")).encode("utf-16"),
        (as_text(rows, lineterminator="\r\n") + "Zürich,5%,1e2,,,,,\r\nTotal,4").encode("cp1252"),
        b"--columns " + as_text(ROWS).encode(),
        b"--columns p1 71 80 12500 F 1 home none\n",
        gzip.compress(as_text(rows).encode(), mtime=0),
    ]


@functools.cache
def workbook_members() -> dict[str, bytes]:
    dated = ["p5", datetime.date(2020, 1, 2), datetime.timedelta(hours=30), 1.5, True]
    with zipfile.ZipFile(io.BytesIO(as_workbook(data=[HEADER, *ROWS, dated]))) as archive:
        return {name: archive.read(name) for name in archive.namelist() if "theme" not in name}


def zipped(members: dict[str, bytes], method: int = zipfile.ZIP_STORED) -> bytes:
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return data.getvalue()


def workbook(data: bytes) -> None:
    """A whole file; or a member's name, a colon, and the XML to put in a sound workbook."""
    member, _, xml = data.partition(b":")
    if (name := member.decode(errors="replace")) in workbook_members():
        data = zipped(workbook_members() | {name: xml})
    table(data)


def workbook_seeds() -> list[bytes]:
    members = workbook_members()
    inner = [name.encode() + b":" + xml for name, xml in members.items() if name.startswith("xl/")]
    return [zipped(members, zipfile.ZIP_DEFLATED), *inner]


def parquet_seeds() -> list[bytes]:
    plain = dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))
    typed = plain | {
        "age": [datetime.datetime(2020, 1, 2)] * 4,
        "weight": [Decimal("80.5")] * 4,
        "income": [[1], [], None, [2, 3]],
        "sex": pa.array(plain["sex"]).dictionary_encode(),
    }
    seeds = []
    for columns, schema in ((plain, False), (typed, False), (typed, True)):
        data = io.BytesIO()
        pq.write_table(pa.table(columns), data, compression="none", store_schema=schema)
        seeds.append(data.getvalue())
    return seeds
