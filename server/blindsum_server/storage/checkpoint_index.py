"""The database's record of which files are a job's checkpoints.

No file is ever written twice, and one counts only once the index names it. So a coordinator that
has lost the database cannot change its successor's checkpoints, whatever it still writes.
"""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class StoredFile(_Frozen):
    """A file in a job's folder, with the BLAKE3 hash of its bytes. The first ones had no hash."""

    name: str
    digest: str = ""


class Entry(_Frozen):
    """One checkpoint, and the best model as of then."""

    rounds: int  # How many had finished.
    file: StoredFile
    best: StoredFile | None = None
    mid_round: bool = False  # It also holds the first sums of the next round.


class CheckpointIndex(_Frozen):
    """A job's checkpoints, the oldest first. A vertical job has none."""

    version: Literal[1] = 1
    serial: int = 0  # How many the job has had. Each file's name has its number.
    entries: tuple[Entry, ...] = ()
    frozen: StoredFile = StoredFile(name="frozen.safetensors")  # If the model has such tensors.

    @property
    def files(self) -> list[StoredFile]:
        """The files of all the entries."""
        named = (it for entry in self.entries for it in (entry.file, entry.best))
        return [*dict.fromkeys(filter(None, named))]

    def extended(self, entry: Entry) -> Self:
        """Add a checkpoint, and keep only it and the last two of finished rounds."""
        finished = [it for it in self.entries if not it.mid_round]
        earlier = finished[-2:] if entry.mid_round else finished[-1:]
        return self.model_copy(update={"serial": self.serial + 1, "entries": (*earlier, entry)})

    def up_to(self, entry: Entry) -> Self:
        """Drop the checkpoints that came after this one."""
        return self.model_copy(update={"entries": self.entries[: self.entries.index(entry) + 1]})
