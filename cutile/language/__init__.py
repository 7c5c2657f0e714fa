"""The kernel language: Python objects that record `tile` ops while a kernel's function runs."""
