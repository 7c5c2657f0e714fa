"""The passes from the `tile` level down to `hopper`, and the CuTe DSL emitter."""
