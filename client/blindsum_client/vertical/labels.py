"""Label DP: randomised response, drawn once for each ID of a dataset and kept for good.

Fresh draws could be averaged. So the first job fixes the terms, and later ones must repeat them.
"""

import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy
from filelock import FileLock
from pydantic import BaseModel

from blindsum_client.policy.rules import RefusalError
from blindsum_client.privacy.ledger import Budget
from blindsum_common.arrays import Array, Floats
from blindsum_common.job.spec import Job
from blindsum_common.privacy.randomness import secret_generator
from blindsum_common.settings.columns import match_key
from blindsum_common.storage.files import private_folder, replacing
from blindsum_common.tasks.vertical import VerticalTask


class LabelTerms(BaseModel):
    """The settings under which a dataset's labels were randomised, which later jobs must match."""

    version: int = 2  # Version 1 stored some IDs under other digests.
    epsilon: float
    id: str
    target: str
    classes: list[list[str]]
    missing: list[str]

    @classmethod
    def of(cls, task: VerticalTask, epsilon: float) -> "LabelTerms":
        return cls(
            epsilon=epsilon,
            id=match_key(task.id),
            target=match_key(task.target),
            classes=[sorted(map(match_key, group)) for group in task.outcome.groups.values()],
            missing=sorted(map(match_key, task.missing)),
        )


class LabelStore:
    """A dataset's randomised labels, kept on disk by ID.

    Datasets with the same rows share their randomised labels, as they share a budget.
    """

    def __init__(self, folder: Path, budget: Budget) -> None:
        self._folder = folder
        # File names are in hexadecimal, since some file systems ignore case or normalise accents.
        names = (dataset.name.encode().hex() for dataset in [budget.dataset, *budget.twins])
        self._paths = [folder / f"{name}.safetensors" for name in names]

    @property
    def _path(self) -> Path:
        return next(filter(Path.exists, self._paths), self._paths[0])

    def terms(self) -> LabelTerms | None:
        """Return the terms that the first job fixed, or None if no labels have been drawn."""
        if not self._path.exists():
            return None
        with safetensors.safe_open(self._path, "numpy") as file:
            return LabelTerms.model_validate_json(file.metadata()["terms"])

    def require(self, terms: LabelTerms) -> None:
        """Raise RefusalError if the labels were already randomised under other terms."""
        if (fixed := self.terms()) and fixed.model_copy(update={"version": terms.version}) != terms:
            raise RefusalError(
                "label_epsilon",
                "this dataset's labels are randomised once, and a job must ask for the same: "
                + json.dumps(fixed.model_dump(exclude={"version"})),
            )

    def labels_for(
        self, job: Job, task: VerticalTask, ids: Array, first_keys: Array, true: Floats
    ) -> Floats:
        """Return the labels that a job uses: randomised under label DP, or else the true ones.

        `first_keys` has the start of the digest that each ID had in version 1.
        """
        if (epsilon := job.privacy.label_epsilon) is None:
            return true
        with FileLock(private_folder(self._folder) / "lock", mode=0o600):
            return self._randomised(LabelTerms.of(task, epsilon), ids, first_keys, true)

    def _randomised(self, terms: LabelTerms, ids: Array, first_keys: Array, true: Floats) -> Floats:
        """Return each ID's stored label, first drawing and storing one for each new ID."""
        known, answers = ids[:0], true[:0]
        self.require(terms)
        if fixed := self.terms():
            stored = safetensors.numpy.load_file(self._path)
            known, answers = stored["ids"].view(ids.dtype), stored["labels"]
            if fixed.version == 1:
                known = _rekeyed(known, ids, first_keys)
                # The file stays at version 1, since it may hold IDs that this table lacks.
                terms = fixed
        new = ~np.isin(ids, known)
        drawn = randomised_response(true[new], len(terms.classes), terms.epsilon)
        known, answers = np.concatenate([known, ids[new]]), np.concatenate([answers, drawn])
        with replacing(self._path) as temporary:
            tensors: dict[str, Array] = {"ids": known.view(np.uint8), "labels": answers}
            safetensors.numpy.save_file(tensors, temporary, {"terms": terms.model_dump_json()})
        order = np.argsort(known)
        found: Floats = answers[order[np.searchsorted(known, ids, sorter=order)]]
        return found


def _rekeyed(known: Array, ids: Array, first_keys: Array) -> Array:
    """Replace the version 1 digests in `known` by those that the table's IDs have now."""
    now = dict(zip(first_keys.tolist(), ids, strict=True))
    starts = known.view("<u8")[::4].tolist()
    rekeyed = np.array(
        [now.get(start, it) for start, it in zip(starts, known, strict=True)], ids.dtype
    )
    if len(known) and not np.isin(ids, rekeyed).any():
        raise RefusalError(
            "label_epsilon",
            "this dataset's labels were randomised under other IDs, and drawing them again would "
            "add to their epsilon",
            "If these are other people, add them as another dataset.",
        )
    return rekeyed


def randomised_response(true: Floats, classes: int, epsilon: float) -> Floats:
    """Apply k-ary randomised response: the true class is e^epsilon times as likely as each other.

    A row with no usable label gets a uniform class, since leaving it out would reveal that fact.
    """
    random = secret_generator()
    redrawn = random.random(len(true)) < classes / (classes + math.expm1(epsilon))
    return np.where(redrawn | np.isnan(true), random.integers(classes, size=len(true)), true)
