"""Binds a call's arguments to a kernel: the facts that specialise it, those that it assumes, and aliasing."""
