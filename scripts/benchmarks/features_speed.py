"""A default features fit: seconds, warm, and the probe's accuracy; the mean of three seeds.

--baseline names a checkout of another release, to run beside this one.
"""

from __future__ import annotations

import os
import subprocess
import sys

import harness

import numpy as np
from features import centred_sets, probe_model

import cdl_lightning as cdl


def main() -> None:
    options = harness.options(__doc__, baseline="")
    table = harness.Table("set", "seconds", "accuracy")
    for name, *rows in centred_sets(options.data, ("usps", "banking77")):
        cdl.DictionaryLearner(steps=3).fit(rows[0][:1000])
        fits = [harness.timed(cdl.DictionaryLearner(random_state=s).fit, rows[0]) for s in range(3)]
        table.add(name, *np.mean([(t, probe_model(fit.model_, *rows)) for fit, t in fits], 0))
    if options.baseline:
        print("\nThe baseline, on", end=" ", flush=True)
        environment = os.environ | {"PYTHONPATH": options.baseline}
        subprocess.run(
            [sys.executable, __file__, "--data", options.data], env=environment, check=True
        )


if __name__ == "__main__":
    main()
