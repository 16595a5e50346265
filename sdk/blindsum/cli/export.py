"""The command that writes a trained model for use outside Blindsum."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from blindsum.terminal import note, say, warn
from blindsum_common.errors import InputError, missing_extra


def export(
    results: Annotated[
        Path, Argument(metavar="RESULTS", help="A results folder, or its model/best.safetensors.")
    ],
    onnx: Annotated[
        Path | None, Option(metavar="FILE", help="Write a table model with its preprocessing.")
    ] = None,
    horizon: Annotated[
        list[float] | None,
        Option(metavar="TIME", help="For a survival model: the risk by this time. Repeat it."),
    ] = None,
    state_dict: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the whole model of a --site, with its local tensors."),
    ] = None,
    site: Annotated[
        Path | None, Option(metavar="DIR", help="The folder of a site that kept tensors local.")
    ] = None,
) -> None:
    """Write a table model as ONNX, or a site's own model of a job with keep_local."""
    if onnx and not (state_dict or site):
        _export_onnx(results, onnx, horizon or [])
    elif state_dict and site and not (onnx or horizon):
        _export_site_model(results, site, state_dict)
    else:
        raise InputError("Give either --onnx FILE, or --site DIR and --state-dict FILE.")


def _export_onnx(results: Path, out: Path, horizons: list[float]) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise missing_extra("--onnx needs the package onnx", "onnx")
    from blindsum.models.fitted import load_model
    from blindsum.models.onnx_export.model import to_onnx
    from blindsum.models.trained import read_job, results_folder

    model = load_model(results)
    _, summary = read_job(results_folder(model.files[0]))
    exported = to_onnx(model, summary, [*dict.fromkeys(horizons)])
    _prepare(out, results_folder(model.files[0]), model.files)
    out.write_bytes(exported.model.SerializeToString())
    for line in exported.lines():
        say(line)
    note(f"Wrote {out}.")


def _export_site_model(results: Path, site: Path, out: Path) -> None:
    import safetensors.torch

    from blindsum.models.site_model import PRIVACY_WARNING, site_model
    from blindsum.models.trained import results_folder
    from blindsum_client.folder import MemberFolder
    from blindsum_common.storage.files import replacing

    model = site_model(results, folder := MemberFolder(site))
    _prepare(out, results_folder(model.source), [model.source, *folder.jobs.glob("*/state/*")])
    metadata = {"format": "pt", "job": model.job, "round": str(model.shared_round)}
    with replacing(out) as temporary:
        safetensors.torch.save_file(model.tensors, temporary, metadata)
    say(
        f"Job {model.job}: the shared tensors of round {model.shared_round}, with this site's "
        f"local ones of round {model.local_round}."
    )
    warn(PRIVACY_WARNING)
    note(f"Wrote {out}.")


def _prepare(out: Path, results: Path, sources: Iterable[Path]) -> None:
    """Make the file's folder. Raises InputError if the file is one that the export comes from."""
    from blindsum_common.results import summary

    names = summary.SUMMARY_FILE, summary.EVIDENCE_FILE, summary.MODEL_FILE, summary.BEST_FILE
    for source in (*sources, *(results / name for name in names)):
        if out.exists() and source.exists() and out.samefile(source):
            raise InputError(f"That would overwrite {source}. Name another file.")
    if out.is_dir():
        raise InputError(f"{out} is a folder. Name a file.")
    out.parent.mkdir(parents=True, exist_ok=True)
