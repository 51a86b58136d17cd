"""The names of the ops that need no kernel of ours. An in-place op goes by the name of its functional form."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# They move, compare or choose values, or do one IEEE operation on each, which rounds alike wherever it runs. Each name
# is that of a torch function, of an aten op, or of both.
EXACT = _names("""
    alias as_strided broadcast_tensors broadcast_to cat chunk clone concat concatenate constant_pad_nd contiguous copy
    detach diag_embed diagonal embedding expand expand_as flatten flip gather hstack im2col index index_copy index_fill
    index_select lift_fresh lift_fresh_copy masked_fill masked_scatter masked_select moveaxis movedim narrow one_hot pad
    permute pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d
    replication_pad2d reshape reshape_as resize roll select select_scatter set slice slice_scatter split
    split_with_sizes split_with_sizes_copy squeeze stack swapaxes t take take_along_dim tensor_split tile transpose tril
    triu unbind unflatten unfold unsafe_split unsqueeze view view_as view_as_complex view_as_real vstack where
    _unsafe_view _unsafe_index _conj conj conj_physical complex _chunk_cat _foreach_copy
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d

    arange empty empty_like empty_strided eye fill full full_like new_empty new_empty_strided new_full new_ones
    new_tensor new_zeros ones ones_like scalar_tensor tensor as_tensor zero zeros zeros_like
    to type type_as _to_copy _to_dense to_dense bfloat16 bool cpu cuda double float half int long

    all allclose amax amin aminmax any argmax argmin bincount bucketize count_nonzero cummax cummin eq equal ge greater
    gt histc isclose isfinite isin isinf isnan isneginf isposinf le less logical_and logical_not logical_or logical_xor
    lt max maximum min minimum ne nonzero searchsorted unique _unique2 unique_consecutive median kthvalue mode
    max_pool2d_with_indices max_pool3d_with_indices max_pool1d adaptive_max_pool2d

    ceil clamp clamp_max clamp_min clip copysign floor hardtanh nan_to_num neg relu round sign threshold trunc
    floor_divide fmod remainder fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask

    _assert_async _local_scalar_dense record_stream is_pinned _pin_memory _nested_tensor_from_mask_left_aligned
""")
# The same, for real numbers and with no `alpha`. Otherwise each is two operations, which a CPU may or may not fuse.
ARITHMETIC = _names("abs add div divide mul multiply reciprocal rsub square sub subtract true_divide")
# Python's operators, and methods that compute no tensor.
PYTHON = _names("""
    __get__ __set__ __getitem__ __setitem__ __len__ __iter__ __bool__ __int__ __float__ __index__ __contains__ __hash__
    __repr__ __format__ __deepcopy__ __reduce_ex__ __array__ __eq__ __ne__ __and__ __or__ __xor__ __invert__ __iand__
    __ior__ __rsub__ backward grad data_ptr dim element_size get_device is_complex is_contiguous is_floating_point item
    ndimension nelement numel numpy register_hook requires_grad_ retain_grad size storage_offset stride tolist
    untyped_storage _set_grad_enabled dropout
""")
# Each is a layer's own arithmetic, which its preset or recipe answers for, or adds up the batch by definition.
LEFT_ALONE = _names("_scaled_mm _scaled_mm_v2 _int_mm nll_loss_forward nll_loss2d_forward _ctc_loss")
# Collectives, FSDP's copies, the profiler's marks and our own kernels.
NAMESPACES = _names("tpquant c10d _c10d_functional _c10d_functional_autograd _dtensor fsdp profiler prim")

# Their last bits follow the shape, so they run in float64 and are rounded once. So does any elementwise op.
IN_FLOAT64 = _names("""
    _adaptive_avg_pool2d avg_pool2d avg_pool3d grid_sampler_2d upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa native_group_norm _weight_norm_interface
    cumprod cumsum logcumsumexp prod index_add index_put _index_put_impl scatter scatter_add scatter_reduce
    _embedding_bag _embedding_bag_forward_only _fft_c2c _fft_c2r _fft_r2c
    addr col2im linalg_cross nansum trace _trilinear
    celu elu glu hardshrink hardsigmoid hardswish leaky_relu log_sigmoid_forward mish polar _prelu_kernel
    softshrink binary_cross_entropy binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss
""")
