"""Derives a kernel's backward pass from its first-level IR, as more first-level IR.

`derivation` runs the steps in order. All but `reverse` rewrite a forward program into one with the same gradient, and
`reverse` differentiates whatever it is given. docs/gradients.md has the outline.
"""
