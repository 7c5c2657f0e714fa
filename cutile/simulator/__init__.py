"""Runs a kernel on NumPy arrays, a tile at a time, in its real element types, and checks lowered pipelines."""

from cutile.simulator.checker import Report, check
from cutile.simulator.faults import Fault
from cutile.simulator.running import simulate

__all__ = ["Fault", "Report", "check", "simulate"]
