"""Autotuning: picks a kernel's constants and schedule by timing them on the GPU, or by the cost estimator."""
