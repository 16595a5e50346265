"""A submitted job, parsed once from what travels: its settings, its model's shape, its code."""

import functools
import json
import re
from dataclasses import dataclass
from typing import Self

from pydantic import ValidationError

from blindsum_common.compression.base import Compressor
from blindsum_common.compression.methods import compressor_for
from blindsum_common.errors import InputError
from blindsum_common.hashing import digest
from blindsum_common.job.kinds import queries_of
from blindsum_common.job.spec import Job
from blindsum_common.model.manifest import Manifest
from blindsum_common.privacy.query import Query
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.network import input_width, output_width
from blindsum_common.tasks.bundle import check_bundle, code_hash
from blindsum_common.tasks.table import TableTask
from blindsum_common.v1.site_pb2 import JobPackage

MAX_PACKAGE_BYTES = 6 * 1024 * 1024
JOB_ID = re.compile(r"[a-z0-9][a-z0-9-]{0,63}")


@dataclass(frozen=True)
class Study:
    """A submitted job, as the coordinator and each site parse it from the same bytes."""

    id: str
    package: JobPackage
    job: Job
    manifest: Manifest
    code_hash: str | None  # None for a built-in task.
    digest: bytes

    @classmethod
    def parse(cls, job_id: str, package: JobPackage) -> Self:
        if not JOB_ID.fullmatch(job_id):
            raise InputError("A job's id has only lower-case letters, digits and hyphens.")
        if package.ByteSize() > MAX_PACKAGE_BYTES:
            raise InputError("The job, its manifest and its code are over the limit of 6 MiB.")
        try:
            job = validate(Job, json.loads(package.job), "The job")
            manifest = Manifest.model_validate_json(package.manifest)
        except ValidationError as error:
            raise InputError(f"The model's manifest: {error.errors()[0]['msg']}.") from None
        except (ValueError, RecursionError):
            raise InputError("The job is not valid JSON.") from None
        if job.task.shows_sites and not job.sites:
            raise InputError("A job with figures for each site must list them. Add sites = [...].")
        if isinstance(job.task, TableTask):
            _require_resolved_start(job.task)
        code = None
        if bool(manifest.tensors) != (job.task.has_model and not job.vertical):
            raise InputError("The model has no trainable weights to share, or must share none.")
        if job.code:
            check_bundle(job.code, package.files)
            code = code_hash(job.code, package.files)
        elif package.files:
            raise InputError("A built-in task takes no code.")
        if job.privacy.per_example and manifest.of("buffer"):
            raise InputError("Buffers cannot leave a site under record or person privacy.")
        compressor_for(job, manifest).require_model()
        whole = digest("job", job_id, package.submitter, package.job, package.manifest, code or "")
        return cls(job_id, package, job, manifest, code, whole)

    @functools.cached_property
    def queries(self) -> dict[str, Query]:
        """All that the job may ask of a site, by name."""
        return queries_of(self.job, self.manifest, self.digest)

    @functools.cached_property
    def compressor(self) -> Compressor:
        return compressor_for(self.job, self.manifest, self.digest)


def _require_resolved_start(task: TableTask) -> None:
    if (start := task.start) is None:
        return
    widths = input_width(task), output_width(task)
    if isinstance(start, str) or (len(start.inputs), len(start.output_centre)) != widths:
        raise InputError("task.start lacks a scaling that fits. Use `blindsum job submit`.")
