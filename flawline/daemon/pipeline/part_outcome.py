"""One camera's result for a part, as the part tally and the image archive receive it after inspection."""

from collections.abc import Sequence

import msgspec

from flawline.core.frames import Image
from flawline.core.regions import Defect
from flawline.journal.image_archive import ArchivedPart
from flawline.protocol.events import Severity


class PartOutcome(msgspec.Struct, frozen=True):
    """A verdict with its evidence. For lost frames, `part.seq` is that of their `gap` event."""

    part: ArchivedPart
    lot: str | None
    part_count: int = 1
    """More than 1 only for a run of lost frames."""
    image: Image | None = None
    is_taught: bool = True
    """False if the verdict is that of an untaught recipe."""
    defects: Sequence[Defect] = ()
    severities: Sequence[Severity] = ()
    worst_defect_seq: int | None = None
    worst_label: str | None = None
    """The class of that defect, or else the name of its cluster."""
