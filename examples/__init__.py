"""Scripts that check themselves. The tests, the benchmarks and `cutile demo` share the matmul and the attention."""
