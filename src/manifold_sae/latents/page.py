"""The content of a page, as plain data."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from manifold_sae.core.errors import UserError
from manifold_sae.core.files import PathLike, write_text
from manifold_sae.core.serialization import to_jsonable
from manifold_sae.latents.rendering import SIGNATURE, render_page

TokenCounts = list[tuple[str, int]]


@dataclass(frozen=True)
class RowExample:
    """A row on which a latent or a group is active."""

    row: int
    """The index in the stored activations."""
    activation: float
    spans: list[tuple[str, float | None]]
    """The text of each token of the context, and its activation, or None if it was not encoded.
    A sentence is one span, and a row without text has none."""
    span_index: int = 0
    """The index of the row's own span."""

    @property
    def token(self) -> str | None:
        return self.spans[self.span_index][0] if self.spans else None


@dataclass(frozen=True)
class LogitEffects:
    """The tokens whose logits a direction raises and lowers most, each with its effect."""

    promoted: list[tuple[str, float]]
    suppressed: list[tuple[str, float]]


@dataclass(frozen=True)
class ActivationHistogram:
    """The distribution of the nonzero activations."""

    edges: list[float]
    counts: list[int]


@dataclass(frozen=True)
class RelatedLatent:
    """A neighbor of the page's latent or group, or a member of the group."""

    latent: int
    cosine: float
    """Of its decoder row with the page's latent, or with the subspace of the page's group."""
    rate: float
    cofiring: float
    """The fraction of the page's active rows on which it fires."""
    texts: list[str]
    """The most frequent tokens among its strongest rows, or its strongest sentence."""


@dataclass(frozen=True)
class CoordinateSegment:
    """An interval of a group's coordinate, or some adjacent tokens of a family."""

    coordinate: float
    """The mean over its rows, in [0, 1]."""
    fraction: float
    """Of the rows that were assigned to a segment."""
    tokens: TokenCounts
    example: RowExample
    points: list[list[float]]
    """A sample of its outputs, [n, 2], in the principal plane of the segments' mean outputs."""
    logits: LogitEffects | None = None
    """Of its mean output minus the mean over all segments."""


@dataclass(frozen=True, repr=False)
class LatentPage:
    """The page of a latent or a group. A notebook displays it."""

    name: str
    """Such as "latent 12", "group 17" or "family 203"."""
    source: str
    latents: list[int]
    row_count: int
    """The number of indexed rows."""
    active_count: int
    threshold: float
    """The activation above which a row is active. It is 0 except for a discovered feature."""
    histogram: ActivationHistogram
    tokens: TokenCounts
    """The most frequent tokens of the active rows."""
    top: list[RowExample]
    typical: list[list[RowExample]]
    """Random active rows from each quartile of the activation's magnitude, the highest first."""
    neighbors: list[RelatedLatent]
    logits: LogitEffects | None
    """Of the decoder row, or of a group's mean output. None without a language model."""
    notes: list[str]
    shape: str | None = None
    members: list[RelatedLatent] = field(default_factory=list)
    coordinate: str | None = None
    """The definition of a group's coordinate."""
    is_cyclic: bool = False
    segments: list[CoordinateSegment] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"LatentPage({self.name}, rate={self.rate:.3g})"

    def _repr_html_(self) -> str:
        return render_page(self, is_document=False)

    @property
    def rate(self) -> float:
        """The fraction of the indexed rows that are active."""
        return self.active_count / max(self.row_count, 1)

    @property
    def file_name(self) -> str:
        return f"{self.name.replace(' ', '-')}.html"

    def to_dict(self) -> dict[str, Any]:
        """Return the page's content as JSON data."""
        return to_jsonable(asdict(self) | {"rate": self.rate})

    def save(self, path: PathLike) -> Path:
        """Write the page as one HTML file, which has no scripts and needs no network.

        Args:
            path: A new file, or an earlier page, which is replaced.

        Returns:
            The file's path.
        """
        file = Path(path).expanduser()
        if file.exists() and not (file.is_file() and _is_saved_page(file)):
            raise UserError(f"{file} already exists and is not a latent page; choose another path")
        write_text(file, render_page(self, is_document=True))
        return file


def _is_saved_page(path: Path) -> bool:
    with path.open("rb") as file:
        return SIGNATURE.encode() in file.read(512)
