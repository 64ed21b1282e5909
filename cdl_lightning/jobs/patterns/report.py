"""The report's sections on repeated patterns."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray

from cdl_lightning.jobs.patterns.decomposition import Events
from cdl_lightning.jobs.patterns.head import CodedRecording, PatternHead
from cdl_lightning.jobs.patterns.inputs import TrainingSignals
from cdl_lightning.jobs.recordings.recording import Recording
from cdl_lightning.report.figures import figure_grid
from cdl_lightning.report.summary import Section, display_name, html_table

# Each of the first atoms is drawn in one of matplotlib's ten colours.
_MAX_DRAWN_ATOMS = 10
_MAX_CLOSE_UPS = 4
_CHANNEL_LINE_STYLES = ("-", "--", ":")
_CLOSE_UP_ATOM_LENGTHS = 12
# The overview draws the lowest and the highest value in each of so many bins.
_N_OVERVIEW_BINS = 1500
_N_TICKS = 5
_MAX_TICK_CHARACTERS = 32
_SIGNAL_COLOUR = "0.55"


def sections(head: PatternHead, training: TrainingSignals) -> Iterator[Section]:
    """The atoms, their counts, and the events of the training recording."""
    coded = head.code(training.recordings[0])
    events = coded.signal.events
    signal = training.signals[0]

    text = "The shapes that repeat, in their strongest channels. The first explains most."
    yield "Patterns", text, _atoms_figure(head, events)
    yield "Events", f"An event is one atom at one time: {len(events):,} in all.", _counts(events)
    text = "Below the signal, each dot is an event. Red bands are stretches that no atom explains."
    yield "The recording", text, _overview(head, coded, signal)
    if len(events):
        text = "The signal is grey. The fit is drawn over each event, in the colour of its atom."
        yield "Close-ups", text, _close_ups(head, coded, signal)


def _counts(events: Events) -> str:
    energies = events.energies()
    lines = []
    for atom in range(events.n_atoms):
        amplitudes = events.amplitudes[events.atom_indices == atom]
        if len(amplitudes):
            share = f"{energies[atom] / energies.sum():.1%}"
            lines.append((atom, f"{len(amplitudes):,}", f"{np.median(amplitudes):.4g}", share))
        else:
            lines.append((atom, "0", "", ""))
    return html_table(("atom", "events", "median amplitude", "share of the events' energy"), lines)


def _atoms_figure(head: PatternHead, events: Events) -> Figure:
    """A panel for each atom. Its channels are drawn as they were scaled, so that all show."""
    atoms = head.learned.atoms[:_MAX_DRAWN_ATOMS]
    counts = np.bincount(events.atom_indices, minlength=events.n_atoms)
    figure, panels = figure_grid(len(atoms), min(len(atoms), 3), 2.2)
    channels = _strongest_channels(np.hstack(list(atoms)))
    for number, (panel, atom) in enumerate(zip(panels, atoms, strict=True)):
        for channel, style in zip(channels, _CHANNEL_LINE_STYLES, strict=False):
            panel.plot(atom[channel], style, color=f"C{number}", label=_name(head, channel))
        _set_title(panel, f"atom {number}: {counts[number]:,} events")
        panel.set_xlabel("step")
        if len(atom) > 1:
            # Matplotlib would drop a label that starts with "_", and parse one that has "$".
            lines = panel.get_lines()
            legend = panel.legend(lines, [" "] * len(lines), fontsize=8, frameon=False)
            for text, line in zip(legend.get_texts(), lines, strict=True):
                text.set(text=line.get_label(), parse_math=False)
    return figure


def _overview(head: PatternHead, coded: CodedRecording, signal: ndarray) -> Figure:
    """The first atom's strongest channel over the whole recording, above the amplitudes."""
    figure, (signal_panel, event_panel) = figure_grid(2, 1, 1.9, sharex=True)
    channel = _strongest_channels(head.learned.atoms[0])[0]
    bins = np.unique(np.linspace(0, len(signal), _N_OVERVIEW_BINS, endpoint=False).astype(int))
    lowest = np.fmin.reduceat(signal[:, channel], bins)
    highest = np.fmax.reduceat(signal[:, channel], bins)
    extremes = np.column_stack([lowest, highest]).ravel()
    signal_panel.plot(bins.repeat(2), extremes, color=_SIGNAL_COLOUR, lw=0.6)
    burst_bins = bins[np.logical_or.reduceat(coded.signal.in_burst, bins)]
    full_height = signal_panel.get_xaxis_transform()
    signal_panel.vlines(burst_bins, 0, 1, "mistyrose", lw=2, transform=full_height, zorder=0)
    _set_title(signal_panel, _name(head, channel))

    events = coded.signal.events
    for atom in range(events.n_atoms):
        is_of_atom = events.atom_indices == atom
        middles = events.starts[is_of_atom] + head.atom_length / 2
        amplitudes = events.amplitudes[is_of_atom]
        event_panel.plot(middles, amplitudes, ".", color=f"C{atom}", ms=4, rasterized=True)
    event_panel.axhline(0, color=_SIGNAL_COLOUR, lw=0.6)
    _set_title(event_panel, "amplitude")
    _set_time_axis(event_panel, coded.recording, 0, len(signal))
    return figure


def _close_ups(head: PatternHead, coded: CodedRecording, signal: ndarray) -> Figure:
    """For each of the first atoms, the stretch around its event of median amplitude."""
    events = coded.signal.events
    atoms = np.unique(events.atom_indices)[:_MAX_CLOSE_UPS]
    figure, panels = figure_grid(len(atoms), 1, 1.9)
    length = min(_CLOSE_UP_ATOM_LENGTHS * head.atom_length, len(signal))
    for panel, atom in zip(panels, atoms, strict=True):
        of_atom = events.select(events.atom_indices == atom)
        median_start = of_atom.starts[of_atom.amplitudes.argsort()[len(of_atom) // 2]]
        first = int(np.clip(median_start - length // 2, 0, len(signal) - length))
        steps = np.arange(first, first + length)
        channel = _strongest_channels(head.learned.atoms[atom])[0]
        panel.plot(steps, signal[steps, channel], color=_SIGNAL_COLOUR, lw=1.8, alpha=0.6)

        is_shown = (events.starts + head.atom_length > first) & (events.starts <= steps[-1])
        shown = events.select(is_shown)
        for start, shown_atom in zip(shown.starts, shown.atom_indices, strict=True):
            covered = steps[(start <= steps) & (steps < start + head.atom_length)]
            panel.plot(covered, coded.signal.fitted[covered, channel], f"C{shown_atom}", lw=1)
        _set_title(panel, f"{_name(head, channel)}, around an event of atom {atom}")
        _set_time_axis(panel, coded.recording, first, first + length)
    return figure


def _strongest_channels(atom: ndarray) -> ndarray:
    return np.argsort(-np.square(atom).sum(1), kind="stable")


def _name(head: PatternHead, channel: int) -> str:
    name = head.windowing.channels.name_of(channel)
    return display_name(name) if isinstance(name, str) else f"channel {name}"


def _set_time_axis(panel: Axes, recording: Recording, first: int, stop: int) -> None:
    """Show these steps, and label some with their times as the file writes them."""
    steps = np.linspace(first, stop - 1, 2 * _N_TICKS + 1).astype(int)[1::2]
    times = recording.written_times_at(steps)
    labels = [display_name(time, _MAX_TICK_CHARACTERS).replace(" ", "\n", 1) for time in times]
    panel.set_xticks(steps, labels, parse_math=False, fontsize=8)
    panel.set_xlim(first, stop - 1)


def _set_title(panel: Axes, text: str) -> None:
    panel.set_title(text, loc="left", fontsize=10, parse_math=False)
