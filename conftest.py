import numpy as np
import pytest

import natloss as nl


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(nl=nl, np=np)
