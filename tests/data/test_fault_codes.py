"""Which values are fault codes by custom."""

import numpy as np
import pytest

from cdl_lightning.data.fault_codes import is_customary_code


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_codes_are_told_from_their_neighbours(dtype):
    codes = [-99, -99.9, 999, -999.9, 9999.99, -99999, 999999, 32767, -32767, -32768, -65535]
    others = [0, -9, 99, 99.9, 998, 999.5, 1000, 1e6, 1e7, 1e8, -1e10, 32768, np.nan, np.inf]
    assert is_customary_code(np.array(codes, dtype)).all()
    assert not is_customary_code(np.array(others, dtype)).any()
