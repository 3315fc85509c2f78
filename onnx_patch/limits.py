"""Bounds on the work that one model can ask for, all far above what real models need."""

MAX_NESTING = 24
"""Subgraphs and local function calls inside one another."""

MAX_NODES = 2_000_000
"""Nodes after local functions are inlined."""

MAX_RANK = 32
"""Dimensions of any tensor."""

MAX_PLUGIN_RANK = 8
"""Dimensions of a plugin's tensor. This is TensorRT's limit."""

MAX_FOLDED_ELEMENTS = 1 << 20
"""Elements of one folded constant, or of an input to one. Larger ones stay as nodes."""

MAX_FOLDED_BYTES = 256 << 20
"""Bytes of all folded constants together."""

MAX_DENSIFIED_BYTES = 1900 << 20
"""Bytes of all sparse weights together, once they are dense."""

MAX_SYMBOLIC_ELEMENTS = 64
"""Elements of an integer tensor whose values are followed symbolically."""

MAX_LOWERED_TERMS = 16_384
"""Displacements that `lower` writes out for one correlation."""

MAX_BOUNDED_ELEMENTS = 1 << 27
"""Elements of a tensor that is carried at its upper bound."""

MAX_BOUNDED_IMAGES = 4096
"""The upper bound of a batch that RoiAlign makes, or that passes through layers for images."""
