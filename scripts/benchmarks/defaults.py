"""What each default step earns: the job's benchmark with the step, and without it.

A step is removed by a public setting where there is one, and otherwise by patching the package.
The second table has the steps that earned nothing, and so run only if a setting asks for them.
--only chooses the steps whose job or name matches a regular expression.
"""

import contextlib
import functools
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import harness

import clusters
import features
import numpy as np
import pandas as pd
import recordings
import recovery
import relations
import sequences
from sklearn.metrics import roc_auc_score

import cdl_lightning as cdl
import logs
from cdl_lightning.dictionary import neighbours
from cdl_lightning.dictionary.moves import Moves

Settings = Mapping[str, object]
Suite = Callable[[Path, int, Settings], Iterator[float]]
"""From the data's folder, a seed and a Recipe's settings to a score for each data set."""


def fit(x: object, y: object, seed: int, settings: Settings, **options: object) -> cdl.Model:
    data = cdl.VectorDataModule(x, y, seed=seed, **options)
    return cdl.Recipe(**settings).fit_quietly(data.dataset, data.options)


def accuracy(model: cdl.Model, x: object, y: np.ndarray) -> float:
    return 100 * float(np.mean(model.predict(x) == y))


def probe(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for name in features.SETS:
        split = features.centred_set(folder, name)
        sizes = {"n_atoms": 128, "sparsity": 8}
        model = fit(split.x_train, None, seed, sizes | dict(settings), val_fraction=0.0)
        yield features.probe_model(model, split)


def purity(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    """Of readable atoms: the share of an atom's ten strongest rows that have one class."""
    for name in harness.EMBEDDING_SETS:
        x, y, _, _ = harness.classification_set(folder, name)
        readable = {"n_atoms": 1024, "coder": cdl.OMP(8, non_negative=True)}
        model = fit(x, None, seed, readable | dict(settings), val_fraction=0.0)
        codes = model.encode(x).to_dense().numpy()
        is_used = np.count_nonzero(codes, axis=0) >= 10
        strongest = y[np.argsort(-codes[:, is_used], axis=0)[:10]].T
        yield 10 * np.mean([np.unique(labels, return_counts=True)[1].max() for labels in strongest])


def atoms_in_use(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    """The percentage of 512 atoms that some training row uses, at sparsity 2."""
    for name in ("digits", "usps"):
        x = harness.classification_set(folder, name)[0][:900]
        sizes = {"n_atoms": 512, "sparsity": 2}
        model = fit(x, None, seed, sizes | dict(settings), val_fraction=0.0)
        yield 100 * (1 - model.evaluate(x)["unused_atoms"])


def classification(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for name in harness.CLASSIFICATION_SETS:
        x, y, new, truth = harness.classification_set(folder, name)
        yield accuracy(fit(x, y, seed, settings), new, truth)


def tables(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for path in sorted((folder / "tables").glob("*.csv.gz")):
        frame = pd.read_csv(path)
        y = frame.pop("label").to_numpy()
        cut = int(0.7 * len(frame))
        yield accuracy(fit(frame[:cut], y[:cut], seed, settings), frame[cut:], y[cut:])


def clustering(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for x, y in clusters.labelled_sets(folder).values():
        model = fit(x, None, seed, {"task": "cluster", "n_clusters": len(set(y)), **settings})
        yield 100 * model.evaluate(x, y)["accuracy"]


def sequence_classes(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for x, y, new, truth in sequences.sequence_sets(folder).values():
        yield accuracy(fit(x, y, seed, settings, sequences=True), new, truth)


def spoken_digits(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as sounds:
        shutil.unpack_archive(folder / "files" / "spoken_digits.zip", sounds)
        train = cdl.VectorDataModule(Path(sounds, "train"))
        test = cdl.VectorDataModule(Path(sounds, "test")).dataset
    model = cdl.Recipe(**settings).fit_quietly(train.dataset, replace(train.options, seed=seed))
    yield accuracy(model, model.block_of(test.rows), test.labels(test.rows))


def sequence_clusters(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for x, y, _, _ in sequences.sequence_sets(folder).values():
        task = {"task": "cluster", "n_clusters": len(set(y))}
        model = fit(x, None, seed, task | dict(settings), sequences=True)
        yield 100 * model.evaluate(x, y)["accuracy"]


def flat_rows(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    """Sequences of one channel, given as plain rows and read as ``cdl fit`` reads them."""
    for x, y, new, truth in sequences.sequence_sets(folder).values():
        if x.shape[2] == 1 and x.shape[1] == new.shape[1]:
            data = cdl.VectorDataModule(x[..., 0], y, seed=seed)
            recipe = cdl.Recipe(**settings)
            dataset = recipe.best_reading(data.dataset, data.options)
            model = recipe.fit_quietly(dataset, data.options)
            yield accuracy(model, new[..., 0], truth)


def contaminated(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for x, _, new, truth in harness.anomaly_sets(folder).values():
        model = fit(x, None, seed, {"task": "detect", **settings})
        yield 100 * roc_auc_score(truth, model.anomaly_score(new))


def clean(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for x, y, new, truth in harness.anomaly_sets(folder).values():
        model = fit(x[y == 0], None, seed, {"task": "detect", "novelty": True, **settings})
        yield 100 * roc_auc_score(truth, model.anomaly_score(new))


def foreign_cells(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for x in relations.numeric_tables(folder).values():
        rows, is_broken = relations.with_foreign_cells(x, np.random.default_rng(seed))
        model = fit(rows, None, seed, {"task": "detect", **settings})
        yield harness.roc_auc(is_broken, model.anomaly_score(rows))


class RareLevelAlarms(NamedTuple):
    is_flagged: np.ndarray
    is_anomaly: np.ndarray
    is_rare: np.ndarray


def alarms_with_rare_level(
    folder: Path, seed: int, settings: Settings
) -> Iterator[RareLevelAlarms]:
    """Flag the rows of each anomaly set, after giving a random 8% of them a rare level.

    As in real tables, the level shows in six columns: with no internet there are no such services.
    """
    for x, y, _, _ in harness.anomaly_sets(folder).values():
        rng = np.random.default_rng(seed)
        is_rare = rng.random(len(x)) < 0.08
        frame = pd.DataFrame(x).add_prefix("x")
        for number in range(6):
            usual_levels = rng.choice(["yes", "no"], len(x))
            frame[f"service {number}"] = np.where(is_rare, "no internet", usual_levels)
        model = fit(frame, None, seed, {"task": "detect", **settings})
        yield RareLevelAlarms(model.predict(frame) == -1, y == 1, is_rare)


def anomalies_flagged(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for alarms in alarms_with_rare_level(folder, seed, settings):
        yield harness.percent(alarms.is_flagged[alarms.is_anomaly])


def alarms_for_others(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    for alarms in alarms_with_rare_level(folder, seed, settings):
        yield harness.percent(~alarms.is_rare[alarms.is_flagged])


def planted_atoms(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    real_cases = [case for case in recovery.CASES.values() if not case.is_complex]
    for case in real_cases:
        problem = case.draw(seed)
        yield recovery.percent_recovered(problem.atoms, recovery.ours(problem.x, case, seed))


def explained(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    """The percentage of the test rows' energy that 128 atoms explain at sparsity 8."""
    for name in harness.CLASSIFICATION_SETS:
        x, _, new, _ = harness.classification_set(folder, name)
        sizes = {"task": "reconstruct", "n_atoms": 128, "sparsity": 8}
        model = fit(x, None, seed, sizes | dict(settings))
        yield 100 * (1 - model.evaluate(new)["reconstruction_error"] ** 2)


def ucr(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    archive = recordings.load_recordings(folder, "ucr")
    yield recordings.share_found(recordings.our_scorer(novelty=True, seed=seed), archive)


def skab(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    archive = recordings.load_recordings(folder, "skab")
    yield recordings.mean_auc(recordings.our_scorer(novelty=True, seed=seed), archive)


def ucr_whole(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    archive = [recording.joined() for recording in recordings.load_recordings(folder, "ucr")]
    yield recordings.share_found(recordings.our_scorer(novelty=False, seed=seed), archive)


def skab_whole(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    archive = [recording.joined() for recording in recordings.load_recordings(folder, "skab")]
    yield recordings.mean_auc(recordings.our_scorer(novelty=False, seed=seed), archive)


def incidents(folder: Path, seed: int, settings: Settings) -> Iterator[float]:
    """The number of incidents that are found in logs that are fitted whole."""
    tallies = [
        logs.tally(logs.flag_whole_log(log, seed), log) for log in logs.read_logs(folder).values()
    ]
    yield sum(tally.incidents_found for tally in tallies)


@dataclass(frozen=True)
class Variant:
    suite: Suite
    step: str
    settings: Settings = field(default_factory=dict)
    patches: Mapping[str, object] = field(default_factory=dict)
    """Replacements, by their paths within the package."""


def do_nothing(*_: object, **__: object) -> None:
    pass


def no_excesses(statistics: np.ndarray, _limits: object) -> np.ndarray:
    return np.zeros_like(statistics[1:])


NO_HEAD_STARTS = {
    "dictionary.neighbours._EDGES_HEAD_START": 0.0,
    "dictionary.neighbours._FULL_WHITENING": neighbours._FULL_WHITENING._replace(head_start=0.0),
}
NO_LAST_MOVES = {"jobs.features.job.use_every_atom": do_nothing}
NO_WEAK_MOVES = {"jobs.features.stages._SETTLING_PASSES": 8}
NO_DIFFUSION = {"jobs.clusters.partition._DIFFUSION_STEPS": 0}
NO_SEQUENCES = {"jobs.sequences.job.SequenceClassification.adopt": do_nothing}
NO_MOVES = {
    "dictionary.passes.Search._try_moves": lambda _, atoms, *__: (atoms, False),
    "dictionary.minibatch.move_atoms": lambda atoms, *_: Moves(atoms, atoms[:, 0].isnan()),
}
NO_REFIT = {"training.state.FitState.add_held_out_rows": do_nothing}
NO_RELATIONS = {"jobs.detection.stages._with_relations": lambda head, scores, *_: (head, scores)}
NO_SECOND_BAGS = {"jobs.detection.job.redraw_from_usual_rows": do_nothing}
NO_DISCOUNTS = {"jobs.detection.minorities._MOST_DISCOUNTS": 0}
NO_WINDOW_KSVD = {"jobs.recordings.job._REFINEMENT_PASSES": 0}
NO_STATISTICS = {"jobs.recordings.scoring._excesses": no_excesses}
REMOVALS = [
    Variant(planted_atoms, "moves inside K-SVD", patches=NO_MOVES),
    Variant(explained, "the refit", patches=NO_REFIT),
    Variant(probe, "pretraining", {"steps": 0}),
    Variant(probe, "neighbours as positives", {"positives": "views"}),
    Variant(probe, "pair noise", {"pair_noise": 0.0}),
    Variant(probe, "the metrics' head starts", patches=NO_HEAD_STARTS),
    Variant(atoms_in_use, "moving unused atoms at the end", patches=NO_LAST_MOVES),
    Variant(purity, "moving weak atoms", patches=NO_WEAK_MOVES),
    Variant(classification, "K-SVD", {"refine_iter": 0}),
    Variant(classification, "the contrast of residuals", {"contrast_steps": 0}),
    Variant(classification, "the refit", patches=NO_REFIT),
    Variant(tables, "column weights", {"contrast_steps": 0}),
    Variant(tables, "the refit", patches=NO_REFIT),
    Variant(clustering, "averaging over the graph", patches=NO_DIFFUSION),
    Variant(clustering, "the metrics' head starts", patches=NO_HEAD_STARTS),
    Variant(sequence_classes, "K-SVD", {"start": "random"}),
    Variant(spoken_digits, "K-SVD", {"start": "random"}),
    Variant(sequence_clusters, "K-SVD", {"start": "random"}),
    Variant(flat_rows, "trying them as sequences", patches=NO_SEQUENCES),
    Variant(contaminated, "K-SVD", {"refine_iter": 0}),
    Variant(contaminated, "trimming", patches={"jobs.detection.job._TRIM": 0.0}),
    Variant(contaminated, "bags of usual rows", patches=NO_SECOND_BAGS),
    Variant(clean, "K-SVD", {"refine_iter": 0}),
    Variant(clean, "the power mean", patches={"jobs.detection.stages._CLEAN_POWER": 1.0}),
    Variant(foreign_cells, "relations", patches=NO_RELATIONS),
    Variant(alarms_for_others, "discounts", patches=NO_DISCOUNTS),
    Variant(anomalies_flagged, "discounts", patches=NO_DISCOUNTS),
    Variant(ucr, "K-SVD", patches=NO_WINDOW_KSVD),
    Variant(skab, "K-SVD", patches=NO_WINDOW_KSVD),
    Variant(ucr_whole, "K-SVD", patches=NO_WINDOW_KSVD),
    Variant(skab_whole, "K-SVD", patches=NO_WINDOW_KSVD),
    Variant(skab, "statistics", patches=NO_STATISTICS),
    Variant(incidents, "statistics", patches=NO_STATISTICS),
]
ADDITIONS = [
    Variant(clustering, "pretrained codes", {"steps": 80}),
    Variant(sequence_classes, "pretraining", {"steps": 10}),
    Variant(spoken_digits, "pretraining", {"steps": 10}),
    Variant(sequence_clusters, "pretraining", {"steps": 10}),
]


def mean_scores(variant: Variant, folder: Path, n_seeds: int) -> np.ndarray:
    """For each seed, the mean over the data sets."""
    with contextlib.ExitStack() as patches:
        for path, replacement in variant.patches.items():
            patches.enter_context(mock.patch(f"cdl_lightning.{path}", replacement))
        scores = [list(variant.suite(folder, seed, variant.settings)) for seed in range(n_seeds)]
    return np.mean(scores, axis=1)


def main() -> None:
    options = harness.options(__doc__, seeds=3, only="")
    warnings.simplefilter("ignore")

    @functools.cache
    def with_defaults(suite: Suite) -> np.ndarray:
        return mean_scores(Variant(suite, "none"), options.data, options.seeds)

    for variants in (REMOVALS, ADDITIONS):
        table = harness.Table("benchmark", "step", "with", "without", "gain, by seed", digits=2)
        for variant in variants:
            benchmark = variant.suite.__name__.replace("_", " ")
            if not re.search(options.only, f"{benchmark} {variant.step}"):
                continue
            default = with_defaults(variant.suite)
            varied = mean_scores(variant, options.data, options.seeds)
            with_step = varied if variants is ADDITIONS else default
            without_step = default if variants is ADDITIONS else varied
            gains = ", ".join(f"{gain:+.2f}" for gain in with_step - without_step)
            means = float(with_step.mean()), float(without_step.mean())
            table.add(benchmark, variant.step, *means, gains)


if __name__ == "__main__":
    main()
