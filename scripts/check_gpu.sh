#!/usr/bin/env bash
# Every GPU test and benchmark. The time limits add up to under ten minutes, and a part that fails
# does not stop the others.
cd "$(dirname "$0")/.." || exit
PYTHON=${PYTHON:-python}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
"$PYTHON" -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU.')" || exit

status=0
timeout 270 "$PYTHON" -m pytest -q -m gpu tests || status=1
timeout 120 "$PYTHON" scripts/benchmarks/gpu_speed.py || status=1
timeout 150 "$PYTHON" scripts/benchmarks/wide.py --device cuda || status=1
exit $status
