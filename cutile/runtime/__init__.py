"""From a call to a launch: arrays, the facts that key a kernel, compiling, caching and the CUDA driver."""
