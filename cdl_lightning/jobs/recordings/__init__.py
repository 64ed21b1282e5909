"""Detecting anomalous intervals in a time series.

These words have one meaning each throughout this folder:

- A *row* is a line of the user's file or array. Rows are placed on an even grid in time, whose
  positions are *steps*. The *time step* is the time from one step to the next.
- A *hole* is a short run of missing samples, which a window bridges. A *gap* is a longer one.
- A channel's *signal* is its samples on the grid, or their increments if it is a counter.
- A *descriptor* is one aspect of one channel's windows of one length. It has three dictionaries,
  its *members*, each of which is learned without one of three folds.
- The folds take turns in time, and each turn is a *segment*.
- A *statistic* is a number for each channel and step, such as the median of the latest samples.
  Its *limits* come from its maxima in consecutive *blocks* of steps.
- A watcher judges consecutive rows on a *track*, by a *growing dictionary* of each statistic.
- An *interval* is a run of flagged steps. A watcher reports one as an *alarm* when it begins.
"""
