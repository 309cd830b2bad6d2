"""Unusual but legal TensorFlow and Keras programs do the same in every mode of the debugger."""

import pytest
from support.harness import PROGRAMS

CASES = [
    "forward_mode",
    "jacobians",
    "gradients_for_each_example_through_vectorized_map",
    "nested_tapes",
    "custom_and_recomputed_gradients",
    "the_profiler_and_summaries",
    "a_saved_model_that_is_trained_on",
    "conversion_to_tensorflow_lite",
    "models_that_are_saved_cloned_copied_and_pickled",
    "ragged_and_sparse_tensors",
    "strings_and_lookup_tables",
    "loops_branches_and_a_tensor_array",
    "a_pipeline_that_calls_a_model",
    "loops_over_data_inside_a_function",
    "python_inside_a_graph",
    "random_generators",
    "complex_numbers_and_doubles",
    "narrow_and_quantized_types",
    "mirrored_strategy",
    "mixed_precision",
    "recurrence_with_masks_and_state",
    "a_gan_with_its_own_train_step",
    "averaging_accumulation_constraints_and_several_steps_in_a_call",
    "stateless_calls",
    "threads_that_train_and_predict",
    "tensorflow_1_graphs",
    "numpy_behaviour",
    "extension_types_and_concrete_functions",
    "deep_recursion",
    "shared_layers_and_tied_weights",
    "errors_that_are_caught",
    "xla_around_and_inside",
    "variables_that_change_shape_or_are_made_in_the_first_call",
]


@pytest.mark.parametrize("case", CASES)
def test_a_program_does_the_same_in_every_mode(modes, case):
    modes.same_in_every_mode("tensorflow", PROGRAMS / "tensorflow" / "unusual.py", case)
