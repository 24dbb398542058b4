"""Every number that was chosen for speed, with its reason.

One that is marked (order) chooses an algorithm or the order of a sum, so changing it changes the last bits of results.
One that is marked (manual) is also stated in `docs/`. Limits on input, and bounds on rounding errors, stand beside the
code that they govern.
"""

# The passes

MAX_FUSED_TERMS = 96  # distinct operations under one root. It bounds the time that LLVM takes for a loop
MAX_FUSED_ROOTS = 10  # in one stage. Each takes an address register, and a stream of the prefetcher
SMALL_WORK = 20_000  # operations, below which a stage runs as early as it can, because its result takes no room
MAX_CHEAP_TERMS = 8  # quick operations that cost no more than reading their result from memory
MAX_RECOMPUTED_TERMS = 24  # of any kind, which cost no more than reading their result from main memory
RECOMPUTED_ELEMENTS = 1 << 16  # from which an activation is worth a second computation. Smaller ones stay in a cache
STALE_KERNELS = 6  # after which an array has left the cache, so computing it again is as quick as reading it
SLICE_CACHES = 4  # what a layer reads and writes of a slice, in private caches. The shared cache holds that much
MAX_SLICES = 64  # each has its own launches, so this bounds the time to plan
PHASE_ELEMENTS = 1 << 11  # of each array, that go through all phases together. A few such fit the first-level cache
PHASE_LOOKAHEAD = 8  # other stages that may lie between two phases, such as those that make a mask
LEAST_BAND_ROWS = 48  # if phases have products, so that a panel is used a few times from the first-level cache
RECOMPUTED_COLUMNS = 512  # from which the backward pass computes attention's weights again (manual)
RECOMPUTED_DEPTH = 256  # of the products that lead to them at most. No head is larger
BANDED_CACHES = 0.25  # that the images between a depthwise layer and a 1x1 layer fill, from which they go by bands
BAND_CACHE_SHARE = 1 / 4  # for a band of them
REPEATED_LINE_SHARE = 0.1  # of the first layer's lines, that two threads may both compute
WASTED_ARENA_SHARE = 0.03  # in gaps, from which the arena is laid out a second time, by size
WASTED_ARENA_BYTES = 1 << 20  # at least, for that
MAX_SORTED_BLOCKS = 2000  # for that, whose time grows with their square
ARENA_GAP_BYTES = 5 * 64  # an odd number of cache lines keeps arrays of equal size out of each other's cache sets

# Plans and replays

LARGE_WORK = 4_000_000  # operations from which work that is run only once repays compiling kernels for it (order)
MAX_PLANS = 32  # for one segment. More would rarely be used again, and each keeps its expressions (manual)
REPEAT_LOOKBACK = 4  # earlier places of a run of operators, which finds a block that holds the same run so often
REPEAT_PERIODS = 32  # lengths of a block that are tried. A net has a few kinds of layer, each with its multiples
MAX_SHARED_PLANS = 512  # for one segment of a Predictor, which covers a text's lengths. Each is about 30 KB (manual)
LEAST_BLOCK_OPERATORS = 12  # in a repeated block that is planned only once. Fewer are as quickly planned as found
LEAST_BLOCK_BYTES = 1 << 20  # of its weights, beside whose reading the microseconds of one more native call are little
LEAST_STAGE_LAYERS = 4  # of a detector at one resolution, from which their reuse repays one more plan to make and store
PIECE_WORK = 64_000_000  # operations in a piece of a detector's boxes, beside which its calls cost little (order)
PIECE_WORK_PER_BYTE = 16  # of the weights, which every piece reads again (order)
MOST_PADDED_ROWS = 32  # in the smallest piece, however light they are, so that few boxes stay quick (order)
PIECE_FACTORS = (16, 4, 1)  # the sizes of the pieces over the smallest. Each has a plan (order, manual)
RELEASED_BYTES = 1 << 17  # from which a packed weight gives up its memory. The allocator keeps smaller blocks anyway
MAX_REPLAYS = 32  # for one plan, likewise
MAX_ONE_OFF_NETS = 128  # whose plans are kept, which covers a script that calls RunOperatorOnce in a loop (manual)
MAX_ONE_OFF_BYTES = 1 << 18  # a one-off net that is larger holds weights, which should not outlive it
SMALL_READ = 0.25  # of a table. If a run reads more, copying the table for an update adds little to its cost (manual)
PIN_LIFETIME = 16  # runs for which a blob that was fetched regularly may go unread before it is no longer stored
REPLAY_PATIENCE = 2.5  # runs' worth of replays, after which it seems that the user wants many blobs (manual)
LEAST_REPLAY_SHARE = 0.5  # of a run, at which a replay is counted, since even the shortest must be planned (manual)
FORESEEN_BYTES = 32 << 20  # of other blobs, that a replay then adds. They cost less than planning another (manual)
FORESEEN_GROWTH = 2  # for each further run's worth, it adds so many times what has been computed, so replays stay few
RECIPE_MEMORY_SHARE = 0.25  # of the process's limit, for a recipe's values. The next run needs the rest (manual)
GIVEN_AWAY_BYTES = 8 << 20  # from which a replayed blob is not kept beside the user's copy

# Which layers `quantize` makes int8

LEAST_INT8_MULTIPLY_ADDS = 1 << 14  # for an example. Fewer take less time than converting their input (manual)
LEAST_INT8_DEPTH = 3  # channels that a filter reads. They are padded to four, so with fewer it is slower (manual)
LEAST_INT8_INTENSITY = 24  # multiply-adds for each element read or written, from which converting those pays (manual)

# Results that are remembered while planning. A net repeats few, and the bounds keep a long-lived process from growing

REMEMBERED_LAYERS = 1024  # choices and geometry of a layer, which is several large nets at several sizes
REMEMBERED_DETAILS = 4096  # kernel functions' texts, layouts and library plans, of which a layer has a few (manual)
REMEMBERED_FORMS = 1 << 15  # of values. One that is forgotten costs a new plan, so there is room for many
REMEMBERED_COPIERS = 256  # compiled copies for feeds and fetches, each of which keeps working memory

# Definitions

DEFINITION_COLUMN_ELEMENTS = 1 << 21  # that a convolution on NumPy unfolds at a time, to stay in a cache (order)
ONE_THREAD_WORK = range(10_000, 4_000_000_000)  # less wakes no thread of NumPy's, and more outlasts their spin (manual)
SMALL_TABLE = 1 << 17  # elements that a kernel rewrites in the time that NumPy takes to change a few rows
ROW_UPDATE_COST = 2  # elements that such a kernel rewrites in the time that NumPy takes for each further one
SORTED_INDEX_COST = 100  # and in the time that NumPy takes for each index, to find the distinct ones

# The system

UNCHECKED_BYTES = 1 << 26  # below which a request is not worth the system calls that find the limit on memory
MPI_SLEEP_SHARE = 0.01  # of its wait so far, that a rank sleeps between two looks. So it is at most that much late
MPI_SLEEP_SECONDS = 0.01  # at most, at which the looks already cost nothing
MAX_SKIPPED_BATCHES = 64  # of others on a shared reader, that reading ahead passes over. No machine has more GPUs
BUSY_PLAN_TURNS = 10  # in which all steps of a plan wait for queues, before it sleeps. One may yet free another
PLAN_SLEEP_SECONDS = 0.001  # between two looks at those queues. It is small beside a step of training
BUCKET_BYTES = 4 << 20  # of tensors in one MPI message. Latency counts little, and few wait for the last (manual)

# The autotuner

SEARCH_RUNS = 5  # of each algorithm. The quickest counts, which leaves out interruptions
SEARCHED_CUDNN_PLANS = 8  # each takes a while to build, and cuDNN lists the likely ones first

# The GPU. These follow from NVIDIA's documents, and have not been tuned on one

GPU_BLOCK = 256  # threads in a block: eight warps, so that neighbouring rows share the first-level cache
GPU_LEAST_BLOCKS = 2  # that must fit a multiprocessor together, which leaves a thread 128 registers
GPU_ENOUGH_THREADS = 1 << 17  # about half of what a large GPU holds at once. Long sums are cut into so many (order)
GPU_VECTOR = 4  # elements that a thread loads at once, which is 16 bytes of float32 (order)
GPU_SECTOR = 8  # the float32 that a GPU reads from memory at once
GPU_LEAST_ROWS = 4  # that a thread of a reduction takes, whose loads are then under way together (order)
GPU_TEAM_VECTORS = 8  # of a row that the threads of a block reduce side by side at least: a cache line (order)
GPU_UNSPLIT_ROWS = 16  # of a thread, up to which joining parts would cost more than cutting the sum gains (order)
GPU_SMALL_STAGE = 1 << 21  # positions up to which a stage is moved to join others, although its arrays then live longer
GPU_JOINED_LAUNCHES = 48  # small ones that become one. Each thread looks for its own among them
GPU_NARROW_CHANNELS = 4  # in a group, up to which matrices are too thin for a library (order)
GPU_MAX_SWEEPS = 64  # of a strided data gradient, each of which is a launch of the direct kernel (order)
GPU_UNROLLED_TAPS = 32  # along the last axis. More would not fit a thread's registers
GPU_MAX_RUN = 16  # outputs of a thread. With a row of taps they fit the 128 registers that leave a GPU half full
GPU_FEW_TAPS = 3  # up to which neighbouring outputs share so few loads that half that run is better
GPU_COLUMN_ELEMENTS = 1 << 28  # of a batch that are unfolded at a time for cuBLAS, which bounds that to 1 GiB (order)
GPU_CUBLAS_WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for its largest GPUs
GPU_CUDNN_WORKSPACE_BYTES = 1 << 30  # beyond which a plan of cuDNN's takes more memory than its speed is worth
GPU_MAX_GRAPHS = 16  # for one executable, and blocks in its ring. Fewer sets of addresses than that come up in turn
GPU_MOVES = 3  # times that an input is fed before it gets a fixed place, so that graphs do not depend on its address
GPU_HOST_COPY_BYTES = 64 << 20  # of integers from the host that stay there too, in case they are ids or lengths

# The CPU from here on. The numbers were fitted on Zen 3 and Zen 5 cores, and cycles are those of one core. Estimates of
# cycles choose among algorithms and cut sums into tasks, so all of them are (order).

# Caches. Round figures, so that results do not depend on the processor's model

AVX512_CACHE_BYTES = 1 << 20  # that a core with AVX-512 has to itself (order)
CACHE_BYTES = 1 << 19  # and any other core (order)

# Threads and tasks

MIN_TASK_CYCLES = 4000  # a hand-over between cores takes several hundred (order)
MAX_TASK_CYCLES = 4_000_000  # about a millisecond, which bounds the wait for a thread that started late (order)
FEW_SUM_PARTS = 8  # into which even a short sum is cut, if they are worth a task each (order)
MANY_SUM_PARTS = 64  # into which a long one is cut, for a machine with many cores. The longest get more (order)
SUM_PART_CYCLES = 8000  # of each of those at least, which is about what a barrier costs there (order)
LEAST_SUM_ROWS = 32  # in each of those. Its row of partial results is written, read and added once more (order)
LEAST_SUM_DEPTH = 512  # likewise if each term is a multiply-add, which is far quicker than a trip to memory (order)
TASKS_PER_THREAD = 4  # so that a thread that falls behind can be helped
FURTHER_TASK_CYCLES = 32_000  # of each, if a thread has several. Every task starts its streams of memory anew
FEW_TASKS_PER_THREAD = 2  # where each task streams all of a filter, or reads the lines that its neighbours read
MAX_CALL_CYCLES = 5e8  # in one native call, after which Python gets a turn, to notice Ctrl-C
LAUNCH_CYCLES = 300  # to start one, with the cache misses of its code and its arguments
LIGHT_CYCLES = 30_000  # for each further thread, below which a launch may move to a neighbour's wave
MAX_LIGHT_LAUNCHES = 64  # that wait for a wave at a time, which bounds how far they move and what they keep alive
OPEN_WAVES = 8  # heavy ones by which it may move ahead. Preparing a filter takes a chain of about so many launches
JOINED_WAVES = 2  # the newest, which a heavy launch may join. A filter's gradient and its update are two
FULL_WAVE_CYCLES = 200_000  # for each further thread, from which a launch gains little by sharing a wave
EVEN_WAVE_SHARE = 0.95  # of the threads that its tasks must keep busy for that
GROUP_SHARES = 8  # whose threads count their tasks in one word. So many cores share a cache on AMD's
WOKEN_WORKERS = 4  # by each thread. Three rounds then reach 64. It has not been tuned on so many
IDLE_SPINS = 30_000  # of a worker before it sleeps: about half a millisecond, which bridges the Python between two runs
YIELD_SPINS = 4096  # after which a waiting thread offers its core to the thread that it may be waiting for

# Memory

LEAST_LODGED_SHARE = 0.5  # of a gradient's memory that activations must fill, since it is then held for all the step
LEASED_BYTES = 1 << 16  # from which a user's array is in reused memory. Below it, malloc has no fresh pages to touch
SMALL_STATE_BYTES = 1 << 14  # up to which a run's new parameters share one block, since each lease takes 2 µs
SHARED_COPY_BYTES = 1 << 19  # from which a feed or a fetch is worth waking the other threads for
RECENT_BYTES = 64 << 20  # of spare blocks that outlive their plans, for work that frees all its memory (manual)
RECENT_SIZES = 32  # of such blocks, which keeps the search through them short
KNOWN_SIZES = 4096  # of blocks, after which the table of shelves starts again, so that it cannot grow without end
LEAST_ARENA_BYTES = 1 << 22  # so that all small plans share one arena, which stays in the cache
EXACT_BYTES = 1 << 30  # from which sizes are not rounded to a power of two, because address space may be limited
SCRATCH_GAP_BYTES = 3 * 64  # between a task's scratch arrays, for the same reason as ARENA_GAP_BYTES

# The register tile

# The most rows for each number of vectors, by the number of registers, from the best width on. The sums, one row of B
# and one element of A must fit. Eight sums keep two multiply-add units with a latency of four busy, and more save loads
TILE_ROWS = {32: {4: 6, 3: 8, 5: 5, 2: 12, 1: 12}, 16: {3: 4, 2: 6, 1: 12}}
LEAST_TILE_SUMS = 8  # vectors. A lower tile takes several panels abreast
OWN_HEIGHT_GAIN = 1.04  # from which a lower tile is worth compiling for some number of rows (order)
RAGGED_DEPTH = 128  # from which the tests for a last, overlapping tile cost nothing, so that all sizes share that code
OVERLAPPED_DEPTH = 16  # from which a narrow product hides the epilogue of the tile before. float32's gain nothing
TILE_WINDOWS = 8  # rows that start where a table says. Each takes an address register
TILE_VECTORS = 5  # across a tile at most
WINOGRAD_TILE_VECTORS = 4  # in Winograd's products, whose many planes of sums must stay in the cache
LATE_TILE_VECTORS = 2  # there, if the task also transforms the panel
TILE_LOOP_SLOTS = 0.7  # multiply-adds that the loop's own instructions displace, for each k
TILE_LOAD_SLOTS = 0.5  # and loads
TILE_LATENCY_SLOTS = 9  # multiply-adds that fit in the time that one takes, so a smaller tile is no quicker
UNROLLED_DEPTH = 12  # of a run of memory, up to which the loop over it would cost more than its code
UNROLLED_COPIES = 8  # vectors, or taps, that a copy takes without a loop

# Products by panels

PANEL_DEPTH = 1024  # of a packed panel. With a tile's width it fits a quarter of the cache (order)
GATHERED_PANEL_DEPTH = 256  # of one that its own task gathers, which should be used from the first-level cache (order)
LEAST_SLAB_SHARE = 1 / 4  # of such a depth. Where the sum has no divisor that large, a deeper slab is better (order)
FEW_ROWS = 128  # that one or two tasks take, so that they may as well gather the panels themselves (order)
MULTIPLY_ADD_CYCLES = 0.5  # for a vector, with two units
LOAD_CYCLES = 0.5  # likewise
PRODUCT_START_ROWS = 2  # that the first pass over B costs beyond its arithmetic
PRODUCT_FINISH_TERMS = 8  # that starting and storing a sum costs
SUM_THREADS = 2  # whose best cut of a product's rows stays possible, however its epilogue's sums are cut (order)
CHUNK_SLACK = 1.15  # by which its chunks of rows may overflow their share of the cache, to be whole parts (order)
STRAGGLER_SHARE = 0.04  # of a task, by which the last thread is late, for each doubling of the threads beyond two
PRODUCT_CACHE_SHARE = 0.3  # for a task's rows of A and their sums. The panels and the results pass through the rest
ROW_TABLE_ELEMENTS = 16  # that a row takes besides, in tables and partly used cache lines
LEAST_WINDOWS = 64  # in a task, even if they overflow that share, because neighbouring windows share their pixels
A_CYCLES = 0.125  # for a task to read an element of A from the shared cache
PACKED_B_CYCLES = 0.03  # and of a packed panel, which is prefetched
GATHERED_B_CYCLES = 0.4  # and of a panel that it gathers or transforms
PACK_CYCLES = 0.25  # to copy an element into a panel, or into Im2Col's columns
WEIGHT_PACK_CYCLES = 0.7  # if it is a weight, which comes from main memory
BAND_TILE_ROWS = 120  # for which a phase's tile is chosen. Every height divides it, so the tallest wins

# bfloat16

LEAST_ROUNDED_USES = 16  # of each factor of a matrix product, that repay rounding it (order)
ROUNDING_CYCLES = 0.15  # to round an element of a filter that is being trained, with its trips to memory

# Batched products

TRANSPOSED_RUN = 48  # terms in one chain if A is transposed. They are a band's rows, so whole tiles (order)
UNPACKED_ROWS = 24  # up to which B is read too few times to repay a copy
LONG_TASK_ROWS = 1024  # that a task of phases may take, however long they are, so that copying B costs it 2%
KEPT_PANEL_ELEMENTS = 1 << 23  # of one B, that a thread keeps as panels while it goes through the rows

# Products with a transposed A, such as filter gradients

SUM_RUN = 128  # pixels or tiles in one product, whose B then stays in the first-level cache (order)
TRANSFORMED_SUM_RUN = 32  # if the task transforms them too, and so holds all their planes (order)
CROWDED_B_BYTES = 256  # rows of B that are a multiple of this apart would not stay there, so they are copied
CROWDED_A_BYTES = 1024  # likewise for A, of which a tile needs only one line of each row
LEAST_COPY_USES = 64  # of each element, that repay such a copy
SLAB_COLUMNS = 256  # of B that are packed together, which is about what that cache holds of a run
MANY_SUM_ROWS = 256  # of the result, from which a slab has half as many, so that its sums stay in the cache
LEAST_TASK_ROWS = 96  # of the result, in a task. Each task packs B again, which so many rows repay
SUMS_CACHE_SHARE = 1 / 4  # for the sums of a task
SCARCE_TASK_ROWS = 24  # or so many, if threads would otherwise be idle
LONG_SUM = 8  # times the result's rows for each task, from which tasks divide only the sum, and so share no input

# Choosing a convolution's algorithm

WEIGHT_BYTES_PER_CYCLE = 6  # at which a core streams weights that are in no cache of its own
UNHIDDEN_SHARE = 0.3  # of the shorter of arithmetic and streaming, which does not overlap the longer
BROADCAST_CYCLES = 0.08  # for an element of A, beyond its multiply-adds
WINDOW_CYCLES = 4  # for a window's entry in the table, and its epilogue
FILTER_GRADIENT_CYCLES = 0.55  # for a multiply-add there, with the sums' trips to the cache
WINDOW_PACK_CYCLES = 2  # to pack a vector of a window for it
NARROW_CHANNELS = 4  # in a group, up to which a depthwise kernel's shuffles stay within a quarter of a vector
NARROW_CYCLES = 0.6  # for a multiply-add with such a shuffle
SHUFFLED_CYCLES = 0.8  # and with a wider one
BLOCK_CYCLES = 20  # for each output, to rearrange the pixels of a strided convolution into blocks
LAYOUT_CYCLES = 1  # to transpose an element, with its trip through the shared cache
LEAST_TURNED_CHANNELS = 4  # that a transpose costs, however few there are
MAX_SWEEPS = 4096  # launches of a strided backward pass, beyond which planning takes longer than the definition
PADDED_COPY_RATIO = 16  # times the images, that a copy with its padding may take
PADDED_COPY_ELEMENTS = 1 << 22  # and so many more, which are quickly written

# Winograd's method

WINOGRAD_CHANNELS = 64  # in a panel, so that all its planes fit the cache beside the tiles (order)
LATE_WINOGRAD_CHANNELS = 32  # if its own task transforms it (order)
FEW_TILES = 64  # up to which a task transforms the filter itself, since the transformed one is larger (order)
FEW_BLOCKS = 4  # of columns, beyond which tasks take a few each, and would all transform the same tiles
FEW_GRADIENT_BLOCKS = 2  # likewise for the other operand of a filter gradient
WINOGRAD_CACHE_SHARE = 0.8  # for a task's tiles and sums. Larger chunks stream the filter less often
GRADIENT_CACHE_SHARE = 0.6  # for the sums of all filters, in a filter gradient
GRADIENT_BLOCK_VECTORS = 2  # of filters in a task, where they do not all fit
LEAST_SUM_TILES = 96  # in a part of a filter gradient's sum, which ends with a transform of its own (order)
TILE_RUN = 32  # tiles whose pixels stay in the cache from one block of channels to the next
TILE_A_CYCLES = 0.375  # for a task to get an element of A by transforming it
TRANSFORMED_B_CYCLES = 0.125  # and to read one of a transformed panel, which is used too briefly to hide its prefetch
PLANE_MULTIPLY_ADD_CYCLES = 0.53  # for a vector, in such short products
LEAST_PLANE_DEPTH = 4  # that a product costs, however few the channels
TRANSFORM_CYCLES = 5  # for a vector of a plane, in or out
GROUPED_TRANSFORM_CYCLES = 7  # with groups, whose pixels are read a piece at a time
RAGGED_TRANSFORM_CYCLES = 12  # with groups that do not fill their vectors
SHARED_TRANSFORM_CYCLES = 4  # as a launch of its own
FILTER_TRANSFORM_CYCLES = 2.5  # for a vector of a plane of the filter
GUARDED_FILTER = 1 << 16  # weights that stay in a cache, so that the guard can weigh them at each step (manual)
GUARDED_PIXELS = 1 << 14  # beside whose products one more pass over any filter is under 1% (manual)
WHOLE_SEARCH_CYCLES = 100  # for the guard to find a fraction in one column, which is a cache miss

# Convolution from NCHW to NCHW

PLANAR_STRIDE = 4  # along a line, up to which wide loads and a shuffle beat the changes of layout
PLANAR_TAPS = 32  # vertical ones, which are unrolled
PLANAR_COPY_CACHES = 8  # that the copies under one line of outputs may fill
PLANAR_STREAMS = 32  # planes that the processor follows at once. More are copied
PLANAR_CACHE_SHARE = 1 / 4  # for a task's copies
PLANAR_LOOKUP_CYCLES = 1.5  # to find a row of B in the table
PLANAR_LOAD_CYCLES = 1.5 / 16  # for an element of it. The wider a vector, the more often it straddles cache lines
PLANAR_LATENCY_CYCLES = 4  # of a multiply-add, which no smaller tile beats
PLANAR_EDGE_SHARE = 0.15  # of a tile's width that each range of lines wastes at its end
PLANAR_STORE_CYCLES = 3 / 16  # for each of one filter's outputs
PLANAR_COPY_CYCLES = 2  # for a vector of a copy, and as many again for each unit of stride
PLANAR_LINE_VECTORS = 0.5  # that starting a line of a copy costs

# Sliding windows

GROUP_LANES = 64  # channels in a group at most. Wider shuffles would take more registers than there are
GROUP_REGISTERS = 8  # that a group fills at most. For 16 of NEON's, LLVM takes seconds, and in checked mode minutes
LINE_TAPS = 32  # along the last axis, which are unrolled. More get a loop (order)
LINE_PAD = 64  # pixels there, for which the edges have code of their own. More get a loop (order)
LINE_TERMS = 750  # multiply-adds in one block of a line, beyond which its four kinds compile too slowly
LINE_PIXELS = 8  # outputs in a block, which hide the latency of a multiply-add (order)
LEAST_LINE_PIXELS = 3  # in a filter gradient, even if its sums then leave no registers for them
SPARE_REGISTERS = 2  # that a filter gradient leaves for the loaded input and a mask
SHORT_LINE_BLOCKS = 4  # up to which a line's blocks are made equal. In a longer line a short last one does not matter
UNEVEN_LINE_BLOCKS = 2  # if they cannot be quite equal. Beyond, the code that all lengths share is only 4% slower
TAP_LINES = 8  # of a filter gradient that are summed together at most, so that they share the loads of dy
SLIDING_TERM_CYCLES = 0.7  # for a vector under one tap, with its load
SLIDING_STORE_CYCLES = 3  # for a vector of outputs
PREFETCHED_CACHES = 2  # that the input fills, from which the next line is prefetched
PREFETCHED_STRIDE = 2  # lines, and pixels for each output, that are prefetched at most

# Loops, transposes and indexing

VECTORS_IN_STEP = {32: 6, 16: 4}  # through a long formula, by the number of registers. More would spill
ROWS_IN_STEP = {32: 4, 16: 3}  # that are each reduced to a number together, since each is one chain
LONG_RUN = 4096  # terms, from which a row is summed in several chains, since it may be the only row (order)
RUN_CHAINS = 4  # so many, which hide the latency of an addition (order)
SPELLED_TERMS = 4  # up to which a sum of long rows in memory is written out, to need no partial results (order)
REDUCED_ROWS = 4  # summed in registers between two updates of the partial results (order)
UNCUT_SUM_ROWS = 256  # up to which tasks divide only the columns, and need no second launch (order)
LEAST_PART_ROWS = 16  # of a partial result, so that those are few beside the terms (order)
LOOP_COLUMNS = 64  # a task takes a multiple of so many, so that no two write one cache line (order)
REDUCED_ROWS_AHEAD = 16  # of those, that are prefetched
REDUCED_TERM_CYCLES = 0.5  # for each term of a typical reduction, with the loads and arithmetic that give it
ARRAY_CYCLES = 1 / 8  # for a loop to read or write an element
INSTRUCTION_CYCLES = 1 / 32  # and for an operation on it
ROW_CYCLES = 4  # to start a row
LONG_ROWS = 128  # on both sides of a transpose, beyond which so many at once would evict each other from the cache
LONG_ROW_BOX = (16, 1024)  # rows and columns of the result that are then written together
SHORT_ROW_BOX = (256, 128)  # and otherwise
INTERLEAVED_ROWS = 4  # up to which a few shuffles beat turning a whole square
TURN_CYCLES = 20  # for a square block of a transpose
TURNED_VECTOR_CYCLES = 5  # and for each of its vectors
INDEX_CYCLES = 2  # to read and check an index
TAKEN_ELEMENT_CYCLES = 1 / 4  # to move an element of its slice
CLEARED_ELEMENT_CYCLES = 1 / 8  # to write a zero
INDEXED_ROWS = 64  # that share the look at one vector of indices
LONG_INDEXED_ROW = 256  # elements, beyond which rows lie so far apart that each is a stream of the prefetcher
LONG_INDEXED_ROWS = 8  # that then share it
UNFOLDED_WINDOW_CYCLES = 8  # to start one of Im2Col's windows
HEAP_LEVEL_CYCLES = 20  # for each of TopK's results and each doubling of its row: mostly mispredicted branches
REGION_ELEMENT_CYCLES = 2  # for an element of RoIAlign's result, at the usual four samples
SAMPLED_ROW_CHANNELS = 8  # from which GridSample reads a pixel's channels together, although that takes two transposes
SUPPRESSED_BLOCK = 128  # boxes that are compared all with all. Fewer take more calls of NumPy, and more waste pairs

# Ragged ids

REMEMBERED_COUNTS = 1024  # of ids or bags, for which one operator keeps what its shape rule gave. Each takes 1 KB
RAGGED_SPARES = 64  # blocks of one size that are kept, since a run frees those of all its tables at once
ID_VECTOR_BYTES = 1 << 23  # up to which one thread copies a fed vector in less time than a plan for its size takes
LEAST_RAGGED_ELEMENTS = 1 << 12  # from which an operator that runs alone gains enough by a kernel to compile one
ALIGNED_TABLE_BYTES = 1 << 24  # up to which a Predictor copies a table to align it. Larger ones mostly are aligned
NEAR_TABLE_BYTES = 1 << 19  # up to which a table stays in a core's cache, so that a prefetch would only cost
PREFETCHED_LINES = 128  # of the rows ahead, which take about as long as a trip to memory
PREFETCHED_IDS = 8  # ahead at least, however long their rows are
TAKEN_ROWS_AHEAD = 24  # that a gather from a large table prefetches
STREAMED_IDS = 512  # ahead, that the indices themselves are prefetched. Among the rows the processor loses their stream
PREFETCHED_COLUMNS = 256  # of a row that is read whole. The processor finds the rest by itself
BAG_REGISTER_SHARE = 1 / 2  # for a piece of a bag's sum
BAG_ELEMENT_CYCLES = 1 / 8  # to read an element of a row and add it
PRODUCT_LANES = 32  # partial sums of the product of two rows (order)
STEPPED_COLUMNS = 64  # of a row, that an update's rule takes at a time. With its moments they fit the registers
STEPPED_ELEMENT_CYCLES = 1 / 8  # for an element of each of its tables
MAX_WHOLE_ROW = 1024  # columns, up to which a row-wise rule is unrolled
DIGIT_BITS = 9  # of a radix sort. Two digits serve 262,144 rows, and their counters cost little beside 1,000 ids
MAX_RADIX_IDS = 1 << 18  # up to which it is quicker than NumPy's sort. It reads the ids in no order
LISTED_IDS = 2048  # among which a task lists its own at a time. The list stays in the first-level cache
OWNED_ROW_BITS = 4  # so many low bits of an index do not choose its task, so that two do not write one cache line
