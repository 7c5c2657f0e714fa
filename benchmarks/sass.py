"""Finds a compiled kernel's steady loop, and what should not be in it."""

import re

_LINE = re.compile(r"^(\.L_\w+):|^\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", re.MULTILINE)
_LOOP_END = re.compile(r"@\S+ BRA .*\((\.L_\w+)\)")
_PRODUCT = re.compile(r"\b[HQI]GMMA\b")
_WAIT = re.compile(r"WARPGROUP\.DEPBAR\.LE gsb0, 0x(\w+)")
_EXPONENTIAL = re.compile(r"MUFU\.EX2")

# Each kind of instruction, and how many a steady loop may have. A mask selects for every element of a tile, while a
# thread has only a few rows and slots to select for. A barrier with no count of threads waits for the whole block.
_LIMITS = {
    "a mask": (re.compile(r"\bF?SEL\b|-INF\b"), 12),
    "a division": (re.compile(r"I2F\S*\.RP\b|\bFCHK\b|\bCALL\b"), 0),
    "a block-wide barrier": (re.compile(r"\bBAR\.(SYNC|RED)\S* \w+$|\bUCGABAR_WAIT\b"), 0),
}


def _count(pattern, instructions):
    return sum(bool(pattern.search(instruction)) for instruction in instructions)


def read(sass):
    """The instructions, and the range of each loop among them. Retries of an mbarrier's wait lie outside the ranges."""
    instructions, labels, loops = [], {}, []
    for label, instruction in _LINE.findall(sass):
        if label:
            labels[label] = len(instructions)
        elif instruction != "NOP":
            instructions.append(instruction)
            if (branch := _LOOP_END.match(instruction)) and branch[1] in labels:
                loops.append(range(labels[branch[1]], len(instructions)))
    return instructions, loops


def steady_loop(sass):
    """Of the innermost loops around wgmma, the shortest of those with the most products. Empty if there is none."""
    instructions, loops = read(sass)
    bodies = {loop: body for loop in loops if _count(_PRODUCT, body := instructions[loop.start : loop.stop])}
    innermost = [
        body
        for loop, body in bodies.items()
        if not any(other != loop and other.start in loop and other[-1] in loop for other in bodies)
    ]
    return min(innermost, key=lambda body: (-_count(_PRODUCT, body), len(body)), default=[])


def intruders(loop):
    counts = {name: (_count(pattern, loop), most) for name, (pattern, most) in _LIMITS.items()}
    return [f"its steady loop has {name} ({count})" for name, (count, most) in counts.items() if count > most]


def exposed_exponentials(loop):
    """How many run with no product in flight. The loop is read round from the wait that leaves a group running."""
    waits = [(place, int(wait[1], 16)) for place, x in enumerate(loop) if (wait := _WAIT.search(x))]
    first = next((place for place, left in waits if left), None)
    if first is None:
        return _count(_EXPONENTIAL, loop)
    drain = min(((place - first) % len(loop) for place, left in waits if not left), default=len(loop))
    return _count(_EXPONENTIAL, (loop[first:] + loop[:first])[drain:])
