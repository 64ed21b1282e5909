"""The jobs that cluster rows and sequences."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.images import has_edges
from cdl_lightning.data.preprocessing import Preprocessing
from cdl_lightning.dictionary.neighbours import COMPARED_ROWS, best_metric
from cdl_lightning.jobs.clusters.stages import (
    cluster_codes,
    cluster_graph,
    cluster_sequences,
    cluster_table,
)
from cdl_lightning.jobs.features.job import Features, feature_preprocessing
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.jobs.sequences.job import SEQUENCE_SETTINGS, plan_atoms
from cdl_lightning.jobs.settings import DICTIONARY, REFINEMENT, WHOLE_PIPELINE
from cdl_lightning.model.model import Model
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import Plan

if TYPE_CHECKING:
    from cdl_lightning.report.summary import Section

MOST_CLUSTERS = 1000
# The limit on pretraining, which runs only if a setting asks for a dictionary.
_MOST_STEPS = 80
# Up to this many columns, rows are a table's.
_MOST_TABLE_COLUMNS = 60
_ATOMS_PER_CLUSTER = 4
_USUAL_ATOMS = 128


class _Clustering(Job):
    def report(self, model: Model, dataset: Dataset) -> Iterable["Section"]:
        from cdl_lightning.jobs.clusters.report import sections

        return sections(model, dataset)


class RowClustering(_Clustering):
    """Codes add nothing to the clusters, so a dictionary is learned only if a setting asks."""

    title = "the task 'cluster'"
    accepts = WHOLE_PIPELINE | {"n_clusters"}

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        _require_enough_rows(dataset, recipe.n_clusters)
        options = options.with_defaults(DataOptions(val_fraction=0.0))
        pretrains = recipe.steps or recipe.asked_of_pretraining(options)
        if _is_table(dataset, options) and not pretrains:
            return _plan_table(dataset, options, recipe)
        if pretrains or recipe.changed(DICTIONARY | REFINEMENT):
            return _plan_codes(dataset, options, recipe)
        return _plan_graph(dataset, options, recipe)


class SequenceClustering(_Clustering):
    title = "a model of sequences"
    accepts = SEQUENCE_SETTINGS | {"n_clusters"}

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        _require_enough_rows(dataset, recipe.n_clusters)
        options = options.with_defaults(DataOptions(val_fraction=0.0))
        plan, scales = plan_atoms(dataset, options, recipe)
        final_stage = partial(cluster_sequences, k=recipe.n_clusters, scales=scales)
        return replace(plan, final_stage=final_stage, method=f"k-means on {plan.method}")


def _require_enough_rows(dataset: Dataset, n_clusters: int | None) -> None:
    if n_clusters is None:
        return
    n_rows = len(dataset.rows.distinct())
    if n_clusters > n_rows:
        raise ValueError(
            f"n_clusters={n_clusters} is more than the {n_rows:,} different rows "
            f"(n_samples={n_rows})"
        )
    if n_clusters > MOST_CLUSTERS:
        raise ValueError(f"n_clusters={n_clusters} is more than {MOST_CLUSTERS}")


def _is_table(dataset: Dataset, options: DataOptions) -> bool:
    schema = dataset.schema
    if schema.n_features <= _MOST_TABLE_COLUMNS and not schema.image_shape:
        return True
    has_vectors = any(column.kind == "vector" for column in schema.table or ())
    return options.has_mixed_units(dataset) and not has_vectors


def _plan_table(dataset: Dataset, options: DataOptions, recipe: Recipe) -> Plan:
    """k-means needs no dictionary. One is learned, for ``encode``, only if a setting asks."""
    preprocessing = Preprocessing(centre=True, scale="columns", impute=True)
    options = options.with_defaults(DataOptions(preprocessing=preprocessing))
    final_stage = partial(cluster_table, k=recipe.n_clusters)
    if not recipe.changed(DICTIONARY | REFINEMENT):
        return Plan(data=options, dictionary=None, final_stage=final_stage, method="k-means")
    plan = _plan_dictionary(dataset, options, recipe, most_steps=0)
    return replace(plan, stages=(recipe.refinement(n_iter=3),), final_stage=final_stage)


def _plan_graph(dataset: Dataset, options: DataOptions, recipe: Recipe) -> Plan:
    if options.preprocessing is None:
        options = replace(options, preprocessing=_graph_preprocessing(dataset, options))
    final_stage = partial(cluster_graph, k=recipe.n_clusters)
    return Plan(
        data=options, dictionary=None, final_stage=final_stage, method="k-means on a kNN graph"
    )


def _graph_preprocessing(dataset: Dataset, options: DataOptions) -> Preprocessing:
    """Images are replaced by the directions of their edges, if those give the better graph."""
    centring = feature_preprocessing(dataset, options)
    shape = dataset.schema.image_shape
    if not has_edges(shape):
        return centring
    rng = numpy_stream(options.seed, "edges")
    rows = dataset.rows.distinct().sample(rng, COMPARED_ROWS)
    rows = rows.preprocessed(centring.fit(rows.raw(), None, dataset.schema))
    return Preprocessing(edges=True) if best_metric(rows, shape, rng).is_of_edges else centring


def _plan_codes(dataset: Dataset, options: DataOptions, recipe: Recipe) -> Plan:
    if recipe.n_clusters and not recipe.n_atoms:
        n_atoms = _ATOMS_PER_CLUSTER * recipe.n_clusters
        if _USUAL_ATOMS < n_atoms <= len(dataset.rows.distinct()) // 2:
            recipe = replace(recipe, n_atoms=n_atoms)
    plan = _plan_dictionary(dataset, options, recipe, _MOST_STEPS)
    return replace(plan, final_stage=partial(cluster_codes, k=recipe.n_clusters))


def _plan_dictionary(
    dataset: Dataset, options: DataOptions, recipe: Recipe, most_steps: int
) -> Plan:
    """The plan of the task "features", with shorter pretraining and no atom a copy of a row."""
    plan = Features().plan(dataset, options, recipe, progress=False)
    assert plan.dictionary is not None
    steps = min(plan.dictionary.steps, most_steps)
    return replace(plan, dictionary=replace(plan.dictionary, steps=steps, hides_rows=True))
