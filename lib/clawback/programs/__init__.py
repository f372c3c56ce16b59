"""One module for each executable, with its options and wiring."""

import atexit
import gc

# The programs allocate many objects and few cycles. By default, collections during imports and at interpreter
# shutdown take a fifth of an idle run's CPU time. This module is imported before any program's own imports.
gc.set_threshold(100_000)
atexit.register(gc.freeze)
