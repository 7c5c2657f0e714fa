"""The IR: its nodes, types, dialects, text and verifier."""
