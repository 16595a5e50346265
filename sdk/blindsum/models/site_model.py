"""One site's whole model: a job's shared tensors, with the local ones that the site trained."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from blindsum.models.initial import read_result
from blindsum.models.trained import SIMULATOR, read_job, results_folder
from blindsum_client.executors.pytorch.model.local_state import LocalStateStore
from blindsum_client.folder import MemberFolder
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.job.study import JOB_ID
from blindsum_common.results.summary import BEST_FILE, EVIDENCE_FILE, MODEL_FILE, Summary

PRIVACY_WARNING = (
    "The local tensors were trained on this site's data without noise, so they are outside the "
    "privacy guarantee and the file needs the same care as the data."
)


class SiteModel(NamedTuple):
    """A state dict, and the job and rounds that it comes from."""

    tensors: dict[str, torch.Tensor]
    source: Path  # The file of the shared tensors.
    job: str
    shared_round: int
    local_round: int  # Earlier, if the site took no part in the last rounds.


def site_model(results: Path, site: MemberFolder) -> SiteModel:
    """Join a fetched model, given its results folder or its file, with a site's local tensors."""
    source = results if results.suffix == ".safetensors" else results / MODEL_FILE
    job, summary = read_job(results_folder(source))
    _require_local_tensors(job, summary, site.require_site().membership.name)
    rounds = {Path(MODEL_FILE).name: summary.rounds, Path(BEST_FILE).name: summary.best_round}
    if not (shared_round := rounds.get(source.name)):
        raise InputError(f"The round of {source} is not known. Name the results folder.")
    store = LocalStateStore(site.jobs / summary.id / "state")
    local_round = _matching_round(store.rounds(), shared_round, summary.id, site)
    try:
        kept, origin = store.newest(local_round), store.origin(local_round)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(
            f"Cannot read round {local_round} in {site.jobs / summary.id}: {error}. Restore the "
            "site's folder from a backup."
        ) from None
    local, shared = kept.local if kept else {}, read_result(source, "python")
    settings = json.loads((results_folder(source) / EVIDENCE_FILE).read_bytes())["job"]
    fits = all(name in shared and _form(shared[name]) == _form(it) for name, it in local.items())
    if not (local and fits) or (origin and origin.job != settings):
        raise InputError(
            f"The job {summary.id} that {site.path} took part in is not the one of {source}. "
            "Fetch the results as this site."
        )
    if origin is None:
        _require_untied(shared, local)
    tied = origin.tied if origin else {}
    # safetensors refuses two names for the same memory.
    own = {name: it.clone() for key, it in local.items() for name in (key, *tied.get(key, ()))}
    return SiteModel(shared | own, source, summary.id, shared_round, local_round)


def _require_local_tensors(job: Job, summary: Summary, site: str) -> None:
    if not job.training.keep_local:
        raise InputError(
            f"{summary.id} has no training.keep_local, so {MODEL_FILE} is every site's whole model."
        )
    if summary.submitter == SIMULATOR:
        raise InputError(
            "These results are of a simulation, which keeps no local tensors. Name the folder that "
            "`job fetch` wrote."
        )
    if not summary.ended:
        raise InputError(f"{summary.id} was {summary.state}. Fetch it again once it has ended.")
    if site not in summary.sites or not JOB_ID.fullmatch(summary.id):
        raise InputError(f"{site} took no part in {summary.id}, so has no local tensors of it.")


def _matching_round(saved: list[int], wanted: int, job_id: str, site: MemberFolder) -> int:
    """The saved round with which the site would have scored the model of the round `wanted`."""
    if not saved:
        raise InputError(
            f"{site.path} has no local tensors of {job_id}. Name the folder of a site that "
            "trained in it, or restore that from a backup."
        )
    if saved[0] > wanted:
        raise InputError(
            f"This model is of round {wanted}, and {site.path} has no local tensors from before "
            f"round {saved[0]}: a site keeps only its last rounds. Export the final model."
        )
    return max(it for it in saved if it <= wanted)


def _require_untied(shared: dict[str, torch.Tensor], local: dict[str, torch.Tensor]) -> None:
    """Refuse if a tensor may be a local one under a second name, which only an origin records."""
    for name in shared.keys() - local.keys():
        for key in local:
            if _form(shared[name]) == _form(shared[key]) and shared[name].equal(shared[key]):
                raise InputError(
                    f"{name!r} may be tied to the local tensor {key!r}, and the release that ran "
                    f"the job did not record that. Load {MODEL_FILE} into the model, and then the "
                    "tensors under local/ in the site's kept-ROUND.safetensors, with strict=False."
                )


def _form(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype
