"""The Python state that a kernel touches while it is traced, found by watching its own thread run.

`hooks` and `bytecode` report each instruction with its operands. `watcher` works out which `places` that reads and
assigns, and notes those outside the kernel in the trace's `accesses`. The reads become the trace's guard. The
assignments, with the kernel's own variables, make up the `snapshots` by which a loop finds what it carries.
"""
