"""Lets `torch.func` run inside `torch.compile`. It is apart, as the compiler is slow to import."""

import torch

from natloss._engine.tensors import operators

# Dynamo would turn the autograd function into a form that `vmap` cannot take.
through_function = torch.compiler.allow_in_graph(operators.through_function)
