"""The parts of an explanation that are read off the lowered kernel and its binary."""

from __future__ import annotations

from cutile.grammar.errors import counted
from cutile.grammar.nodes import Op, resolved_of, schedule_of
from cutile.lowering.analysis.ir import find
from cutile.lowering.target import HOPPER, WARP, footprint
from cutile.runtime.cache.binary import Resources
from cutile.simulator.device.tiles import buffer_name


def choices(kernel: Op) -> list[str]:
    return [repr(resolved_of(kernel).over(schedule_of(kernel))), *(f"- {note}" for note in kernel.get("notes", ()))]


def shared_memory(kernel: Op) -> list[str]:
    launch, rows = kernel.body.ops[-1], []
    for op in find(kernel, "hopper.shared"):
        type = op.result.buffer
        shape = ", ".join(f"{axis}: {size}" for axis, size in type.shape)
        swizzle = f", swizzled by {type.swizzle} bytes" if type.swizzle else ""
        holds = f"{op['copies']} × {type.dtype.name}[{shape}]{swizzle}"
        rows.append((op["offset"], op["copies"] * footprint(type), buffer_name(op, launch), holds))
    for op in find(kernel, "hopper.barriers"):
        holds = f"{op['count']} × mbarrier of {counted(op['arrivals'], 'arrival')}"
        rows.append((op["offset"], op["count"] * HOPPER.barrier_bytes, op.result.name, holds))
    if not rows:
        return ["none"]
    used, width = launch["shared"], max(len("buffer"), *(len(name) for _, _, name, _ in rows))
    return [
        f"{'buffer':{width}}  {'offset':>7}  {'bytes':>7}  holds",
        *(f"{name:{width}}  {offset:7,}  {size:7,}  {holds}" for offset, size, name, holds in sorted(rows)),
        f"{used:,} of a block's {HOPPER.shared_bytes:,} bytes ({used / HOPPER.shared_bytes:.0%})",
    ]


def registers(kernel: Op, resources: Resources | None) -> list[str]:
    launch = kernel.body.ops[-1]
    cluster = f", in clusters of {launch['cluster']}" if launch["cluster"] > 1 else ""
    lines = [f"blocks of {launch['warps'] * WARP} threads{cluster}"]
    for roles in find(kernel, "stage.roles"):
        for role, body in zip(("consumer", "producer"), roles.bodies, strict=True):
            counts = [
                f", {op['count']} registers each by setmaxnreg" for op in body.ops if op.name == "hopper.registers"
            ]
            lines.append(f"{roles[f'{role}s'] * WARP} {role} threads{''.join(counts)}")
    if resources is None:
        return [*lines, "not compiled, so registers and spills are unknown"]
    lines.append(f"{resources.registers} registers a thread at launch")
    spilled = f"SPILLS: {resources.spill_store_bytes} bytes stored and {resources.spill_load_bytes} loaded"
    stack = f"a stack frame of {resources.stack_bytes} bytes" if resources.stack_bytes else "no stack frame"
    lines.append(f"{spilled if resources.spills else 'no spills'}, {stack}")
    if find(kernel, "hopper.wgmma"):
        lines.append("wgmma is SERIALISED by ptxas" if resources.serialised_wgmma else "no wgmma is serialised")
    return [*lines, *(f"ptxas: {remark}" for remark in resources.remarks)]
