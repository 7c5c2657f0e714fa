"""A bilinear resize by any ratio: a rational map finds each output's taps, and a procedural filter weighs them."""

import numpy as np
from harness import check, exact, place, random

import cutile as ct

C, Y, X, R, S = ct.axes("C Y X R S")


def centre(index, up, down):
    """Where an output pixel's centre lies in the image, in units of 1 / (2 * up) of a pixel."""
    return 2 * down * index + (down - up)


def image_spec(up, down):
    return ct.read(C, centre(Y, up, down) // (2 * up) + R, centre(X, up, down) // (2 * up) + S, boundary="clamp")


def tent(index, tap, *, up, down):
    return 1 - abs(centre(index, up, down) % (2 * up) / (2 * up) - tap)


@ct.kernel(image=image_spec, rows=ct.procedural(tent, Y, R), columns=ct.procedural(tent, X, S), out=ct.write(C, Y, X))
def resize(image, rows, columns, out, *, up, down):
    for block in ct.blocks({C: 1, Y: 16, X: 64}):
        out[block] = (image[block] * rows[block] * columns[block]).sum((R, S))


def resized(line, up, down):
    return np.interp((np.arange(len(line) * up // down) + 0.5) * down / up - 0.5, np.arange(len(line)), line)


if __name__ == "__main__":
    image = random(3, 30, 60, dtype=np.float32)
    source, out = place(image, np.empty((3, 50, 100), np.float32))
    resize(source, out, up=5, down=3, R=2, S=2)
    (expected,) = exact(image)
    for axis in (1, 2):
        expected = np.apply_along_axis(resized, axis, expected, 5, 3)
    check("resize", out, expected, roundings=8)
