"""Drafts a vertical job from a sample of each party's table, for `job draft --party`."""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from blindsum.drafting.render import render_vertical
from blindsum.drafting.sample import describe_sample
from blindsum_common.errors import InputError
from blindsum_common.job.spec import Job
from blindsum_common.settings.toml import validate
from blindsum_common.tabular.reading.cells import cell_key
from blindsum_common.tabular.reading.form import NO_OPTIONS, FormOptions
from blindsum_common.tabular.reading.header import quoted
from blindsum_common.tabular.settling.settle import settle
from blindsum_common.text import require_name


def draft_vertical(
    samples: Mapping[str, Path],
    id: str,
    target: str,
    dataset: str,
    features: Sequence[str] | None,
    options: FormOptions = NO_OPTIONS,
) -> str:
    """Return the text of a job file. `samples` gives each party's sample by its name."""
    require_name(dataset, "a dataset")
    if len(samples) < 2:
        raise InputError("A vertical job needs two parties or more. Give a --party for each.")
    if cell_key(id) == cell_key(target):
        raise InputError(f"{quoted(id)} is both --target and --id. Name two columns.")
    wanted = [{cell_key(id)}, {cell_key(target)}]
    headers = {
        require_name(name, "a party"): {
            *map(cell_key, settle(path, options, wanted, used=[]).header)
        }
        for name, path in samples.items()
    }
    holders = [name for name, header in headers.items() if cell_key(target) in header]
    if len(holders) != 1:
        raise InputError(
            f"Exactly one party holds the labels, but {quoted(target)} is in the samples of "
            f"{' and '.join(holders) or 'none'}. Check --target, and the samples' columns."
        )
    for name in features or []:
        if not any(cell_key(name) in header for header in headers.values()):
            raise InputError(f"--features names {quoted(name)}, which no party's sample has.")
    entries, remarks = {}, list[str]()
    for name, path in samples.items():
        chosen = features and [it for it in features if cell_key(it) in headers[name]]
        targets = [target] if name in holders else []
        sample = describe_sample(path, targets, id, chosen, options)
        entries[name] = sample.features
        if sample.targets:
            (outcome,) = sample.targets
            remarks = sample.remarks + remarks
        else:
            remarks += [f"{name}: {remark}" for remark in sample.remarks[1:]]
    text = render_vertical(outcome, entries, remarks, dataset, id, holders[0])
    validate(Job, tomllib.loads(text), "The drafted job")
    return text
