"""What passes need to know of the IR, each worked out in one place."""
