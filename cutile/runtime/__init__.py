"""From a call to a launch. Each part imports only those after it.

`ahead_of_time`  folders of built kernels
`launch`         the path of a call, cold and warm
`pytorch`        custom ops, autograd and `torch.compile`
`binding`        from arguments to the facts that a kernel is compiled for
`cache`          compiling, and compiled kernels on disk
`arrays`         the arrays of NumPy, PyTorch, cutile and DLPack
`watchers`       whether PyTorch must see a call
`driver`         the CUDA driver
"""
