"""Every number that was chosen for speed, with its reason. None of them decides whether a result is right.

A number that is marked (order) decides the order of a sum, so changing it changes the last bits of results. Limits that
the manual promises, and bounds on rounding errors, stand beside the code that they govern.
"""

# The passes

MAX_FUSED_TERMS = 96  # distinct operations under one root. It bounds the time that LLVM takes for a loop
MAX_FUSED_ROOTS = 10  # in one stage. Each takes an address register, and a stream of the prefetcher
SMALL_WORK = 20_000  # operations, below which a stage runs as early as it can, because its result takes no room
MAX_CHEAP_TERMS = 8  # quick operations that cost no more than reading their result from memory
RECOMPUTED_ELEMENTS = 1 << 16  # from which an activation is worth a second computation. Smaller ones stay in a cache
STALE_KERNELS = 6  # after which an array has left the cache, so computing it again is as quick as reading it
SLICE_CACHES = 4  # what a layer reads and writes of a slice, in private caches. The shared cache holds that much
MAX_SLICES = 64  # each has its own launches, so this bounds the time to plan
ARENA_GAP_BYTES = 5 * 64  # an odd number of cache lines keeps arrays of equal size out of each other's cache sets

# Plans and replays

LARGE_WORK = 4_000_000  # operations from which work that is run only once repays compiling kernels for it
MAX_PLANS = 32  # for one segment. More would rarely be used again, and each keeps its expressions
MAX_REPLAYS = 32  # for one plan, likewise
MAX_ONE_OFF_NETS = 128  # whose plans are kept, which covers a script that calls RunOperatorOnce in a loop
MAX_ONE_OFF_BYTES = 1 << 18  # a one-off net that is larger holds weights, which should not outlive it
SMALL_READ = 0.25  # of a table. If a run reads more, copying the table for an update adds little to its cost
PIN_LIFETIME = 16  # runs for which a blob that was fetched regularly may go unread before it is no longer stored
REPLAY_PATIENCE = 2.5  # runs' worth of replays, after which it seems that the user wants many blobs
LEAST_REPLAY_SHARE = 0.5  # of a run, at which a replay is counted, since even the shortest must be planned
FORESEEN_BYTES = 32 << 20  # of other blobs, that a replay then adds. They cost less than planning another
FORESEEN_GROWTH = 2  # for each further run's worth, it adds so many times what has been computed, so replays stay few
RECIPE_MEMORY_SHARE = 0.25  # of the process's limit, for a recipe's computed values. The next run needs the rest
GIVEN_AWAY_BYTES = 8 << 20  # from which a replayed blob is not kept beside the user's copy

# Definitions

DEFINITION_COLUMN_ELEMENTS = 1 << 21  # that a convolution on NumPy unfolds at a time, to stay in a cache (order)
SMALL_TABLE = 1 << 17  # elements that a kernel rewrites in the time that NumPy takes to change a few rows
BUCKET_BYTES = 32 << 20  # of tensors in one MPI message. Beside so many, a network's latency does not count

# The autotuner

SEARCH_RUNS = 5  # of each algorithm. The quickest counts, which leaves out interruptions
SEARCHED_CUDNN_PLANS = 8  # each takes a while to build, and cuDNN lists the likely ones first

# The GPU. These follow from NVIDIA's documents, and have not been measured on one

GPU_ENOUGH_THREADS = 1 << 17  # about half of what a large GPU holds at once. Long sums are cut into so many (order)
GPU_VECTOR = 4  # elements that a thread loads at once, which is 16 bytes of float32
GPU_SECTOR = 8  # the float32 that a GPU reads from memory at once
GPU_FIRST_ROWS = 16  # that a thread of a reduction takes at least, so that partial results are few (order)
GPU_SERIAL_ROWS = 128  # that one thread adds up in about the time of a launch (order)
GPU_NARROW_CHANNELS = 4  # in a group, up to which matrices are too thin for a library
GPU_MAX_PHASES = 64  # of a strided data gradient, each of which is a launch of the direct kernel
GPU_UNROLLED_TAPS = 32  # along the last axis. More would not fit a thread's registers
GPU_MAX_RUN = 16  # outputs of a thread. With a row of taps they fit the 128 registers that leave a GPU half full
GPU_FEW_TAPS = 3  # up to which neighbouring outputs share so few loads that half that run is better
GPU_COLUMN_ELEMENTS = 1 << 28  # of a batch that are unfolded at a time for cuBLAS, which bounds that to 1 GiB (order)
GPU_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for its largest GPUs
GPU_CUDNN_WORKSPACE_BYTES = 1 << 30  # beyond which a plan of cuDNN's takes more memory than its speed is worth
GPU_MAX_GRAPHS = 16  # for one executable. The memory pool hands out fewer sets of addresses than that in turn
GPU_MOVES = 3  # times that an input is fed before it gets a fixed place, so that graphs do not depend on its address
GPU_MAX_PENDING = (
    4  # runs by which the host may be ahead. Each keeps the values that it replaced, in case it is refused
)

# The CPU

SHARED_COPY_BYTES = 1 << 19  # from which a feed or a fetch is worth waking the other threads for
MAX_CALL_CYCLES = 5e8  # in one native call, after which Python gets a turn, to notice Ctrl-C
SCRATCH_GAP_BYTES = 3 * 64  # between a task's scratch arrays, for the same reason as ARENA_GAP_BYTES
