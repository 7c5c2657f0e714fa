"""The cost estimator: `profile` reads a call's `work` off the IR, `estimator` times it, and `search` picks by that."""
