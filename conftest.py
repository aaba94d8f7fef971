import numpy as np
import pytest

import natloss as nl


@pytest.fixture(autouse=True)
def _examples(request, doctest_namespace):
    """Docstrings may use these names, but a page imports its own. Print options end with each."""
    doctest_namespace.clear()
    if request.path.suffix != ".md":
        doctest_namespace.update(nl=nl, np=np)
    with np.printoptions():
        yield
