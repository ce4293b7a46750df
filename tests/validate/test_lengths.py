import random

import numpy as np
import pytest

from gemma4_ft.validate.lengths import Lengths


@pytest.mark.parametrize("count", [1, 2, 100, 151])
def test_percentiles_are_numpys(count):
    values, lengths = random.Random(count).sample(range(1, 2000), count), Lengths()
    for value in values:
        lengths.add(value, "data.jsonl", 1)
    percents = [50, 90, 99, 100]
    expected = np.percentile(values, percents, method="inverted_cdf")
    assert [lengths.percentile(percent) for percent in percents] == expected.tolist()
