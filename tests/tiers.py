"""The cases that `make test` leaves to `make test-all`, so as to end in 20 minutes on slow cores.

Most of the time goes to compiling kernels. `make test` keeps each formula in both types, and on
both narrow and wide rows, but not in every combination.
"""

import re

_EXACT = r"test_(accuracy|gradients|tensor_gradients)\.py::"
_WIDE, _NARROW = r"\b(97|101|128|1031)\b", r"\b(1|2|3|7|48)\b"

_THOROUGH = [
    # Combinations of type, width and kind.
    rf"{_EXACT}.*float64.*{_WIDE}",
    rf"{_EXACT}.*\[portable-float64",
    rf"{_EXACT}.*\[(portable|triton).*\b(96|128|1031)\b",
    r"test_(gradients|tensor_gradients|extremes)\.py::.*counts",
    r"test_labels_as_a_distribution.*probs-101|several_chunks.*probs",
    r"test_tensor_gradients\.py::(test_one_distribution.*probs-101|.*any_floats.*float64)",
    rf"test_gradients\.py::test_loss_and.*(numpy-float32.*{_NARROW}|float64.*True)",
    rf"test_tensor_gradients\.py::.*\[numba-(float32.*probs.*{_WIDE}|float64.*probs)",
    r"test_half_precision_is_exact.*\b(float16-101|bfloat16-3)",
    r"test_a_half_precision_gradient_is.*dtype0",
    # Long rows beyond the Numba kernels' own tests.
    r"test_long_rows_.*\[(portable|triton)",
    r"test_(errors|options|tensor_gradients|autograd)\.py::.*\b2621(47|51)\b",
    # Properties and options, on the other back ends.
    r"test_(options|drop_ins)\.py::.*\[portable",
    r"(any_floats|test_laws\.py).*\[(portable|triton)",
    r"test_many_rows_of_any_floats_at_once|test_rows_of_several_tiles|under_temperature_and_cap",
    # Those that start a compiler, several processes or a long fit.
    r"test_older_processors.*many",
    r"test_inductor_compiles_once|test_data_loader_workers|test_opcheck",
    r"test_a_fused_model_trains.*\b3\b|test_torchrun_shares_out",
    r"test_real_models\.py::test_(a_fused_step|the_example)",
    r"test_one_pass_over_a_stream|test_weights_count_across_chunks|test_neither_the_logits_nor",
    r"test_the_installed_command_shows_progress",
]

is_thorough = re.compile("|".join(_THOROUGH)).search
