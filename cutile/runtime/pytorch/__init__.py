"""What PyTorch sees of a call. Only `watchers` may be imported before PyTorch is."""
