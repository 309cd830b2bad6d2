"""The bounds on what a program or a request may bring. docs/reference/limits.md lists them."""

MIB = 1 << 20

EXPRESSION_LENGTH = 2_000
EXPRESSION_DEPTH = 48
EXPRESSION_ELEMENTS = 1 << 28  # Over all the intermediate results of one evaluation.
SLICE_LENGTH = 1_000
RANK = 32
NAME_LENGTH = 2_000

TENSORS_PER_PROGRAM = 200_000
BREAKPOINTS = 200_000
WATCHES = 100
PROGRAMS = 256
RUN_KEYS = 1_000
MESSAGES = 10_000
LOG_LINES = 1_000

MESSAGE_BYTES = 256 * MIB
STOCK_TENSOR_BYTES = 2048 * MIB
SOURCE_FILE_BYTES = 4 * MIB
SOURCE_BYTES = 64 * MIB
REQUEST_BYTES = 16 * MIB
DEVICE_BYTES = 1 << 30  # The debugger holds at most this much on one accelerator, beyond what the program holds.

JSON_ELEMENTS = 4_000_000
WINDOW_CELLS = 4_000_000
LIVE_SECTIONS = 64
