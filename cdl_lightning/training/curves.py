"""The curves of a fit, which go to its loggers, its progress bars and its report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from cdl_lightning.base.progress import bar

Result = TypeVar("Result")
Curves = dict[str, list[tuple[int, float]]]
"""For each name, its points as (step, value)."""


class MetricLogger(Protocol):
    """The part of a Lightning logger that the stages use."""

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None: ...


@dataclass(eq=False)
class FitLog:
    """Records what a fit measures. Training never reads it."""

    loggers: Sequence[MetricLogger] = ()
    shows_progress: bool = False
    curves: Curves = field(default_factory=dict)
    final_metrics: dict[str, float] = field(default_factory=dict)
    """Those of the finished model."""
    phase: str = ""
    """If set, it goes before each curve's name, and is the title of each progress bar."""

    def add(self, name: str, value: float, step: int | None = None) -> None:
        """Add a point to a curve, by default as its next step, and send it to the loggers."""
        if self.phase:
            name = f"{self.phase}/{name}"
        points = self.curves.setdefault(name, [])
        if step is None:
            step = len(points) + 1
        points.append((step, value))
        for logger in self.loggers:
            logger.log_metrics({name: value}, step)

    def track(
        self, steps: Iterable[tuple[Result, float]], total: int, name: str
    ) -> Iterator[Result]:
        """Yield each step's result, while its value is logged and shown on a progress bar.

        ``name`` is the stage and the quantity, as in "refinement_error".
        """
        stage, _, quantity = name.rpartition("_")
        with bar(steps, self.phase or stage, self.shows_progress, total=total) as progress:
            for result, value in progress:
                self.add(name, value)
                progress.set_postfix_str(f"{quantity} {value:.4f}", refresh=False)
                yield result
