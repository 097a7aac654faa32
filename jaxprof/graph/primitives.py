"""What sort of work each of JAX's primitives does."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


CONTRACTIONS = _names("dot_general conv_general_dilated")
PRODUCTS = CONTRACTIONS | _names("ragged_dot ragged_dot_general")
CALLBACKS = _names("debug_callback debug_print")

# Primitives that change how an array is viewed or stored, and not what it holds.
VIEWS = _names("""
    broadcast_in_dim convert_element_type copy device_put expand_dims name pvary reshape reshard
    sharding_constraint slice split squeeze stop_gradient transpose unstack
""")

# Primitives that tell autodiff or the partitioner something about an array, and leave it unchanged.
ANNOTATIONS = _names("name pvary reshard sharding_constraint")

# Primitives that read only the part of their first operand that they return.
LOOKUPS = _names("dynamic_slice gather slice")

LIGHT_MOVES = VIEWS | _names("""
    axis_index bitcast_convert_type complex debug_callback debug_print dynamic_slice
    dynamic_update_slice empty empty2 imag iota optimization_barrier pad real reduce_precision rev
    select_n tile
""")

HEAVY_MOVES = _names("concatenate gather scatter stack")

# Integer work, so no floating-point operations.
RANDOM = _names("""
    random_bits random_clone random_fold_in random_seed random_split random_unwrap random_wrap
    rng_bit_generator threefry2x32
""")

# Primitives that do no arithmetic on floats, and are rare enough to get a row of their own.
BOOKKEEPING = _names("""
    after_all create_token dce_sink from_edtype get iota_2x32_shape lu_pivots_to_permutation mulhi
    philox2x32 philox4x32 platform_index preduced raw_bits reduced_vary_cast stage swap threefry4x32
    tie to_edtype vary_unreduced_cast vary_unreduced_cast_p
""")

# Primitives that are counted as elementwise, but get a row of their own.
RARE_ELEMENTWISE = _names("""
    acospi asinpi atan2pi atanpi cospi exp2m1 igamma_grad_a log2p1 regularized_incomplete_beta sinpi
    tanpi
""")

LOGIC = _names("""
    and clz eq eq_to ge gt is_finite le le_to lt lt_to ne not or population_count shift_left
    shift_right_arithmetic shift_right_logical xor
""")

ARITHMETIC = _names("""
    abs add add_any ceil clamp conj div floor integer_pow max min mul neg nextafter
    one_minus_square rem round sign square sub
""")

TRANSCENDENTAL = _names("""
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf erf_inv
    erfc exp exp2 expm1 igamma igammac lgamma log log1p log2 logistic polygamma pow rsqrt sin sinh
    sqrt tan tanh zeta
""")

REDUCTIONS = _names("""
    argmax argmin pmax pmin psum reduce reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum reduce_xor
""")

# Primitives that communicate inside a shard_map. Under vmap, the few that remain are reductions.
COLLECTIVES = _names("""
    all_gather all_gather_invariant all_gather_reduced all_to_all pbroadcast pmax pmin ppermute psum
    psum_invariant ragged_all_to_all reduce_scatter unreduced_psum unreduced_reduce_scatter
""")
CUMULATIVE = _names("cumlogsumexp cummax cummin cumprod cumsum")

WINDOWS = _names("reduce_window reduce_window_max reduce_window_min reduce_window_sum")

SCATTER_UPDATES = _names("scatter-add scatter-max scatter-min scatter-mul scatter-sub")

# Primitives that return their first operand with a part changed, in place if XLA is allowed to.
UPDATES = SCATTER_UPDATES | _names("dynamic_update_slice scatter")

ELEMENTWISE = LOGIC | ARITHMETIC | TRANSCENDENTAL

# Every other primitive, also one that this module does not list, is heavy and gets its own row.
LIGHT = LIGHT_MOVES | RANDOM | ELEMENTWISE | REDUCTIONS
