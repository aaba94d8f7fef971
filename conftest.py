import numpy as np
import pytest

import natloss as nl


@pytest.fixture(autouse=True)
def _examples(doctest_namespace):
    """Docstrings may use these names, and a page's print options end with the page."""
    doctest_namespace.update(nl=nl, np=np)
    with np.printoptions():
        yield
