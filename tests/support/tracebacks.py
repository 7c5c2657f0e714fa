"""What the traceback of a `TileError` may show."""

import sys


def assert_only_the_users_frames(caught, file):
    files = {str(entry.path) for entry in caught.traceback}
    assert files == {file} if sys.version_info >= (3, 11) else file in files
