"""A job's rounds as TensorBoard events."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from blindsum_common.errors import missing_extra
from blindsum_common.results.summary import RoundRecord, Summary


def with_events(
    news: Iterable[tuple[list[str], Summary]], folder: Path
) -> Iterator[tuple[list[str], Summary]]:
    """Pass on a job's updates, writing each round to `folder` as TensorBoard scalars."""
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise missing_extra("--tensorboard needs an extra", "tensorboard") from None
    folder.mkdir(parents=True, exist_ok=True)
    # An absolute path, which cannot be taken for the address of a bucket.
    with contextlib.closing(SummaryWriter(str(folder.absolute()), flush_secs=5)) as writer:
        for lines, summary in news:
            for record in map(RoundRecord.model_validate_json, lines):
                plain = {"seconds", "sites", "bytes_up", "bytes_down", "epsilon", "step"}
                scalars = {f"round/{k}": v for k, v in record.model_dump(include=plain).items()}
                scalars |= {f"validation/{k}": v for k, v in record.metrics.items()}
                scalars |= {f"contribution/{k}": v for k, v in record.contributions.items()}
                for tag, value in scalars.items():
                    if value is not None:
                        writer.add_scalar(tag, value, record.round)
            yield lines, summary
