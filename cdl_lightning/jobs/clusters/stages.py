"""The final stages of clustering: partition a sample, and fit a head that assigns all rows."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import class_means, unit_rows
from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.statistics import principal_axes
from cdl_lightning.dictionary.neighbours import best_metric
from cdl_lightning.jobs.clusters import partition
from cdl_lightning.jobs.clusters.counting import Choice, choose_count
from cdl_lightning.jobs.clusters.head import Clusters, GraphClusters, rows_and_codes
from cdl_lightning.jobs.clusters.partition import Cloud
from cdl_lightning.jobs.sequences.features import fit_features, standardised_features
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.jobs.sequences.windows import Scales
from cdl_lightning.model.body import Dictionary
from cdl_lightning.training.state import FitState, Outcome

# The partition is found on so many samples, or on ten for each cluster if that is more.
_SAMPLED_ROWS = 6000
_SAMPLED_SEQUENCES = 2000
# Sequences are clustered by so many principal components of their pooled codes.
_SEQUENCE_COMPONENTS = 40
# The weight of a row's unit code beside its unit point.
_CODE_WEIGHT = 0.5
# With this factor, two levels of a category are as far apart as when they are one-hot.
_CATEGORY_WEIGHT = 1 / 1.4
_MOST_DISCRETE_VALUES = 12
# So few rows at a column's end are no cluster. Their share is kept within these bounds.
_TAIL_ROWS = 5
_TAIL_SHARE_BOUNDS = (0.002, 0.01)
# A cut along one useless column of a table cuts few edges, so a table's cuts must count more.
_TABLE_CUT_POWER = 5
# In a graph, one cluster more or less only divides a class into its styles, so such numbers agree.
_GRAPH_COUNT_TOLERANCE = 0.25
# A row that is repeated this many times as often as usual is a mass of its own, and no mere copy.
_HEAVY_REPEATS = 10
# A mass lies apart if, among so many rows, its nearest is beyond this quantile of their distances.
_ROWS_TO_JUDGE_MASSES = 2000
_APART_QUANTILE = 0.99
# The head is to repeat the partition, so it is regularised only a little.
_INVERSE_PENALTY = 100.0
_LOGISTIC_STEPS = 30
_UNCLEAR = "The rows have no clear clusters: one Gaussian cloud splits about as well."


class Partition(NamedTuple):
    labels: Tensor
    cut_ratio: float
    choice: Choice | None
    """How the number of clusters was chosen; None if it was given."""

    @property
    def classes(self) -> tuple[int, ...]:
        return tuple(range(int(self.labels.max()) + 1))


class LinearLogits(NamedTuple):
    """They are ``x @ coefficients + intercept``."""

    coefficients: Tensor
    intercept: Tensor


def cluster_table(state: FitState, k: int | None) -> Outcome:
    """Plain k-means on weighted columns. The probabilities are those of a Gaussian mixture."""
    loaded, _ = _sample(state, k).load()
    unweighted = _without_tails(loaded.float())
    sources = _column_sources(state.data.preprocessor)
    is_discrete = _is_discrete(unweighted, sources)
    weights = torch.where(is_discrete, _discrete_weights(unweighted, sources), 1)
    x = unweighted * weights

    reference = _table_reference(x, sources, is_discrete, _rng(state, k, "null"))
    clusters = _partition(
        state, Cloud(x, x), Cloud(reference, reference), k, _TABLE_CUT_POWER, tolerance=0
    )
    coefficients, intercept = _nearest_mean(x, clusters.labels)
    head = Clusters(
        classes=clusters.classes,
        coefficients=weights[:, None] * coefficients,
        intercept=intercept,
        uses_codes=False,
        means=class_means(unweighted, clusters.labels),
    )
    return _finish(state, head, clusters)


def _without_tails(x: Tensor) -> Tensor:
    """Each column clipped at a few rows from either end."""
    share = float(np.clip(_TAIL_ROWS / len(x), *_TAIL_SHARE_BOUNDS))
    low, high = x.quantile(torch.tensor([share, 1 - share]), 0, interpolation="nearest")
    return x.clamp(low, high)


def _column_sources(preprocessor: Preprocessor) -> Tensor:
    """For each preprocessed column, a number that the indicators of one category share."""
    sources = torch.arange(preprocessor.n_outputs)
    if preprocessor.keeps_columns:
        sources[: len(preprocessor.sources)] = preprocessor.sources
    return sources


def _is_discrete(x: Tensor, sources: Tensor) -> Tensor:
    n_values = (x.sort(0).values.diff(dim=0) != 0).sum(0) + 1
    has_few_values = n_values <= min(_MOST_DISCRETE_VALUES, len(x) // 10)
    return torch.isin(sources, sources[has_few_values])


def _discrete_weights(x: Tensor, sources: Tensor) -> Tensor:
    """A column of few values splits any rows cleanly, so it counts only if others go with it.

    Its weight rises from 0.1 to 1 as its strongest correlation exceeds that of chance.
    """
    columns = unit_rows((x - x.mean(0)).T)
    is_other_source = sources[:, None] != sources
    correlations = ((columns @ columns.T).abs() * is_other_source).amax(1)
    strongest = torch.zeros(x.shape[1]).scatter_reduce(0, sources, correlations, "amax")[sources]
    chance = 3 / len(x) ** 0.5
    weights = ((strongest - chance) / 0.05).clamp(0.1, 1)
    is_category = sources.bincount()[sources] > 1
    return weights * torch.where(is_category, _CATEGORY_WEIGHT, 1)


def _table_reference(
    x: Tensor, sources: Tensor, is_discrete: Tensor, rng: np.random.Generator
) -> Tensor:
    """Rows with no clusters: a Gaussian, with each discrete column shuffled by itself."""
    reference = partition.gaussian_like(x, rng)
    for source in sources[is_discrete].unique():
        columns = sources == source
        reference[:, columns] = x[:, columns][rng.permutation(len(x))]
    return reference


def cluster_graph(state: FitState, k: int | None) -> Outcome:
    """Divide the rows' kNN graph. The head is a logistic regression on the graph's points."""
    rows = _sample(state, k)
    metric = best_metric(rows, None, _rng(state, k, "neighbours"))
    points = metric(rows)
    clusters = _partition_by_diffusion(state, points, points, k)
    coefficients, intercept = _logistic_regression(points, clusters.labels)
    head = GraphClusters(
        classes=clusters.classes,
        centre=metric.mean,
        axes=metric.axes,
        means=class_means(unit_rows(rows.load()[0]), clusters.labels),
        coefficients=coefficients,
        intercept=intercept,
    )
    return _finish(state, head, clusters)


def cluster_codes(state: FitState, k: int | None) -> Outcome:
    """The same with each row's code beside its point. The head takes the row and the code."""
    rows = _sample(state, k)
    dictionary = Dictionary.copy_of(state.layer)
    features = rows_and_codes(dictionary, *rows.load(dictionary.atoms)).float()
    codes = features[:, state.layer.n_features :]
    metric = state.data.views.metric
    if metric is None:
        metric = best_metric(rows, state.dataset.schema.image_shape, state.rng("neighbours"))
    points = metric(rows)
    clusters = _partition_by_diffusion(
        state, points, torch.cat([points, _CODE_WEIGHT * codes], 1), k
    )
    coefficients, intercept = _logistic_regression(features, clusters.labels)
    head = Clusters(
        classes=clusters.classes, coefficients=coefficients, intercept=intercept, uses_codes=True
    )
    return _finish(state, head, clusters)


def cluster_sequences(state: FitState, k: int | None, scales: Scales) -> Outcome:
    """Divide the kNN graph of the principal components of the sequences' features."""
    extractor = fit_features(state, scales)
    blocks, mean, divisors = standardised_features(extractor, _sample(state, k, _SAMPLED_SEQUENCES))
    features = torch.cat(blocks, 1)
    axes = principal_axes(features, _SEQUENCE_COMPONENTS).axes.T
    components = features @ axes
    points = unit_rows(components)
    clusters = _partition_by_diffusion(state, points, points, k)

    logits = _logistic_regression(components, clusters.labels)
    coefficients = axes @ logits.coefficients / divisors[:, None]  # For the raw features.
    head = SequenceHead(
        **vars(extractor),
        classes=clusters.classes,
        coefficients=coefficients,
        intercept=logits.intercept - mean @ coefficients,
    )
    return _finish(state, head, clusters)


def _rng(state: FitState, k: int | None, purpose: str) -> np.random.Generator:
    """Random numbers. Those behind a choice of the number of clusters do not depend on the seed."""
    return state.rng(purpose) if k else numpy_stream(0, purpose)


def _sample(state: FitState, k: int | None, size: int = _SAMPLED_ROWS) -> Rows:
    """Rows to partition. If the number is to be chosen, they do not depend on the rows' order."""
    rows = _without_mere_copies(state.rows)
    if k:
        return rows.sample(state.rng("sample"), max(size, 10 * k))
    hashes = np.concatenate([row_hashes(chunk.raw().numpy()) for chunk in rows.chunks()])
    is_kept = _outside_inner_masses(rows, hashes)
    by_hash = np.argsort(hashes[is_kept], kind="stable")
    return rows[is_kept][by_hash].sample(_rng(state, k, "sample"), size)


def _without_mere_copies(rows: Rows) -> Rows:
    """Each row once, but a mass of copies as often as its weight asks."""
    if rows.originals is None:
        return rows
    originals, repeats = np.unique(rows.originals[rows.index], return_counts=True)
    weights = (repeats / rows.usual_repeats()).astype(int)
    return rows.at(np.repeat(originals, np.where(weights >= _HEAVY_REPEATS, weights, 1)))


def _outside_inner_masses(rows: Rows, hashes: np.ndarray) -> np.ndarray:
    """False for all but one row of each mass within a cluster, which would seem to be another."""
    _, firsts, value_of_row, repeats = np.unique(
        hashes, return_index=True, return_inverse=True, return_counts=True
    )
    is_mass = repeats >= _HEAVY_REPEATS * np.median(repeats)
    if is_mass.any():
        is_mass[is_mass] = ~_lie_apart(rows[firsts[is_mass]], rows[firsts[~is_mass]])
    is_kept = ~is_mass[value_of_row]
    is_kept[firsts] = True
    return is_kept


def _lie_apart(rows: Rows, others: Rows) -> np.ndarray:
    """Whether each row is further from the ``others`` than nearly any of them is from the rest."""
    points, _ = others.sample(numpy_stream(0, "masses"), _ROWS_TO_JUDGE_MASSES).load()
    usual_distances = torch.cdist(points, points).fill_diagonal_(torch.inf).amin(1)
    distances = torch.cdist(rows.load()[0], points).amin(1)
    return (distances > usual_distances.quantile(_APART_QUANTILE)).numpy()


def _partition_by_diffusion(
    state: FitState, points: Tensor, features: Tensor, k: int | None
) -> Partition:
    """The ``features`` are diffused and divided, and the ``points`` judge the result."""
    reference = unit_rows(partition.gaussian_like(points, _rng(state, k, "null")))
    rows = Cloud(points, partition.diffused(features))
    return _partition(state, rows, Cloud(reference, partition.diffused(reference)), k)


def _partition(
    state: FitState,
    rows: Cloud,
    reference: Cloud,
    k: int | None,
    power: int = 1,
    tolerance: float = _GRAPH_COUNT_TOLERANCE,
) -> Partition:
    """Divide into ``k`` clusters, or if it is None as many as ``choose_count`` finds best."""
    rng = state.rng("partition")
    choice = None
    if k:
        (best,) = partition.ranked_counts(rows, reference, [k], rng, power)
    else:
        choice = choose_count(rows, reference, _rng(state, k, "count"), power, tolerance)
        best = choice.best
    labels = partition.k_means(rows.smoothed, best.n_clusters, rng)
    return Partition(labels, cut_ratio=round(best.cut_ratio, 2), choice=choice)


def _nearest_mean(x: Tensor, labels: Tensor) -> LinearLogits:
    """Those of equal spherical Gaussians around the clusters' means.

    The variance is that along the line from each mean to its nearest rival, where it matters.
    """
    means = class_means(x, labels)
    rivals = torch.cdist(means, means).fill_diagonal_(torch.inf).argmin(1)
    directions = unit_rows(means - means[rivals])
    offsets = ((x - means[labels]) * directions[labels]).sum(1)
    variance = offsets.square().mean() + 1e-4 * x.var(0, correction=0).sum() + 1e-12
    return LinearLogits(means.T / variance, -means.square().sum(1) / (2 * variance))


def _logistic_regression(x: Tensor, labels: Tensor) -> LinearLogits:
    if not labels.any():  # There is one cluster.
        return LinearLogits(x.new_zeros(x.shape[1], 1), x.new_zeros(1))
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=_LOGISTIC_STEPS)
    # Its many small products alternate between NumPy's and SciPy's BLAS, whose idle threads would
    # spin against each other.
    with threadpool_limits(1, user_api="blas"), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # The decisions settle long before.
        warnings.filterwarnings("ignore", "The number of unique classes")
        regression.fit(x.numpy(), labels.numpy())
    coefficients = torch.from_numpy(regression.coef_).T.to(x)
    intercept = torch.from_numpy(regression.intercept_).to(x)
    if len(intercept) == 1:  # For two clusters, scikit-learn gives only the logits' difference.
        halves = x.new_tensor([-0.5, 0.5])
        return LinearLogits(coefficients * halves, intercept * halves)
    return LinearLogits(coefficients, intercept)


def _finish(state: FitState, head: Clusters | SequenceHead, clusters: Partition) -> Outcome:
    """Give the model the head, with its clusters numbered by their sizes among all rows."""
    shares = clusters.labels.bincount().double() / len(clusters.labels)
    # A row with no values gets the clusters' shares, and any other is trusted in full.
    trust = torch.tensor([[0.0, 1e-9], [0.0, 1.0]], dtype=torch.float64)
    head = replace(head, are_clusters=True, temperature=1.0, log_prior=shares.log(), trust=trust)
    head = state.ranks.collect(head)[0]
    model = replace(state.model, head=head)
    labels = [model.predict(model.block_of(rows)) for rows in state.rows.chunks()]
    counts = torch.from_numpy(np.concatenate(labels)).bincount(minlength=len(head.classes))
    sizes, order = counts.sort(stable=True, descending=True)
    state.head = _renumbered(head, order)
    notes = head.notes_on(state.rows) if isinstance(head, SequenceHead) else []
    return _outcome(clusters, sizes.tolist(), notes)


def _renumbered(head: Clusters | SequenceHead, order: Tensor) -> Clusters | SequenceHead:
    """The head in which cluster ``order[i]`` has the number i."""
    assert head.log_prior is not None
    head = replace(
        head,
        coefficients=head.coefficients[:, order],
        intercept=head.intercept[order],
        log_prior=head.log_prior[order],
    )
    if isinstance(head, Clusters) and head.means is not None:
        return replace(head, means=head.means[order])
    return head


def _outcome(clusters: Partition, sizes: list[int], notes: list[str]) -> Outcome:
    chosen: dict[str, object] = {"cut_ratio": clusters.cut_ratio}
    text = f"{len(sizes)} clusters, of {sizes[0]:,} down to {sizes[-1]:,} rows."
    choice = clusters.choice
    if choice is not None:
        chosen["runners_up"] = choice.runners_up
        if choice.runners_up:
            text += f" That number was chosen; the runners-up were {_listed(choice.runners_up)}."
    chosen |= {"n_clusters": len(sizes), "cluster_sizes": sizes}

    caveats = []
    if clusters.cut_ratio > partition.MOST_CLEAR_CUT_RATIO and len(sizes) > 1:
        caveats.append(_UNCLEAR)
    if choice is not None and choice.rivals:
        caveats.append(
            f"The number of clusters is unstable: some samples of these rows give "
            f"{_listed(choice.rivals)} instead. Compare them with n_clusters."
        )
    result = " ".join([text, *caveats])
    return Outcome(chosen=chosen, measured={"result": result}, notes=(*notes, *caveats))


def _listed(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers))
