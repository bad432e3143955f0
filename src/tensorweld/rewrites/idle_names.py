"""Enzyme-JAX's patterns that select no rule. They are accepted, so that its lists run whole."""

from __future__ import annotations

_MERGED = """
abs add and atan2 batch_norm_grad batch_norm_inference batch_norm_training broadcast_in_dim cbrt
ceil clamp compare concatenate conj convert convolution cosine div dot_general dynamic_slice
dynamic_update_slice exp expm1 extend fft floor gather imag iota is_finite log log1p logistic max
min mul neg or pad pow real reduce remainder reshape reverse rotate round rsqrt scatter select sign
sine slice sqrt subtract tanh transpose updatewithoutcorners wrap xor"""

_BY_REASON = {
    "Equal ops are always one node": "cse " + " ".join(f"cse_{op}" for op in _MERGED.split()),
    "The importer has done it": """
        chained_dynamic_broadcast_in_dim_canonicalization
        dynamic_broadcast_in_dim_all_dims_non_expanding
        dynamic_broadcast_in_dim_op_not_actually_dynamic dynamic_gather_op_is_not_dynamic
        dynamic_pad_to_pad dynamic_reshape_op_canon get_dimension_size_op_canon
        get_tuple_element_op_canon lower_extend lower_rotate lower_wrap
        split_convolution_into_reverse_convolution""",
    "The op cannot occur: `rotate`, `wrap` and `extend` are read as slices and concatenations": """
        concat_rotate concat_wrap dusdus_to_dusextend elementwise_extend elementwise_rotate
        elementwise_wrap extend_elementwise extend_pad extend_splat extend_to_broadcast
        extend_unary_elementwise recognize_extend recognize_rotate recognize_wrap
        reduce_window_wrap reshape_extend reshape_rotate reshape_wrap rotate_pad rotate_rotate
        simplify_extend simplify_rotate simplify_wrap slice_extend slice_rotate slice_wrap
        transpose_extend transpose_rotate transpose_wrap widen_extend widen_wrap wrap_elementwise
        wrap_to_broadcast wrap_unary_elementwise""",
    "The op cannot occur: it is another of Enzyme-JAX's own, or has no form in the graph": """
        binomial_progress_const_prop concat_insert_dim_get_dimension_size dot_general_to_symm
        dot_general_to_syrk fuse_add_into_symm fuse_add_into_syrk fuse_mul_into_symm
        fuse_mul_into_syrk gelu_const_prop get_dimension_size_slice_to_batch group_comms_concat
        group_comms_dus group_comms_extend group_comms_reshape group_comms_rotate group_comms_slice
        group_comms_transpose group_comms_wrap lower_comm_region lower_multipad lower_multirotate
        lower_multislice lower_piecewise_select lower_updatewithoutcorners recognize_multi_pad
        recognize_multipad recognize_multirotate recognize_multislice
        recognize_updatewithoutcorners reduce_unused_multirotate reduce_unused_multislice
        relu_const_prop slice_of_updatewithoutcorners softplus_const_prop
        syrk_simplify_output_uplo tgamma_const_prop transpose_syrk_to_syrk
        use_multirotate_neutral_result""",
    "It would pad a larger tensor": "broadcast_pad",
    "A power is slower, and rounds otherwise": "chained_multiply_to_power",
    "It would undo what a barrier is for": "const_prop_through_barrier",
    "Sums and products of slices fuse, and a windowed op does not": """
        self_add_to_convolution_like self_mul_to_convolution_like
        self_subtract_to_convolution_like sum_to_conv sum_to_reducewindow""",
    "No rule is written for it": """
        add_terms_to_reduce all_finite_is_inf all_finite_is_neg_inf all_finite_is_pos_inf
        concat_insert_dim_concatenate concat_insert_dim_reverse concat_insert_dim_scatter
        concat_to_onedim_dusslice concat_view_cse concatenate_slice_to_batch
        concatreshape_to_onedim_dus const_pad_concat_to_concat cse_dot_general_transposed
        cse_reduce_transposed dot_general_unbatch_broadcast gather_of_masked_scatter
        negated_constant_mul_factoring no_nan_zero_base_pow_simplify
        parallel_while_to_batched_scatter reduce_halving_reduce_window reduce_or_and
        reduce_or_and_pad reshape_reduce_window reshape_to_broadcast reverse_slice_to_batch
        scatter_slice_to_batch transpose_partial_symmetry_simplify while_slice_elementwise_carry""",
}

IDLE_NAMES = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
"""Each with the reason why."""
