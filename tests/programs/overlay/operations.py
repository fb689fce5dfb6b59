"""A script that reads lists of file operations, a line each, and prints what came of them."""

import errno
import json
import os
import shutil
import stat
import sys


def write(flags):
    def operation(path, text):
        descriptor = os.open(path, flags, 0o644)
        os.write(descriptor, text.encode())
        os.close(descriptor)

    return operation


def read(path, _):
    with open(path, "rb") as file:
        return file.read().decode()


def describe(status):
    is_file = stat.S_ISREG(status.st_mode)
    return status.st_mode, is_file and status.st_size, is_file and status.st_mtime == 5


def through_descriptor(function):
    def operation(path, other):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return function(descriptor, other)
        finally:
            os.close(descriptor)

    return operation


def inside(path, other):
    root = os.getcwd()
    os.chdir(path)
    try:
        OPERATIONS["create"]("a", other)
        return os.path.relpath(os.getcwd(), root), sorted(os.listdir()), read("a", None)
    finally:
        os.chdir(root)


def walk(folder):
    found = {}
    for entry in os.scandir(folder):
        if entry.is_symlink():
            content = os.readlink(entry)
        else:
            content = walk(entry.path) if entry.is_dir() else read(entry.path, None)
        found[entry.name] = describe(os.lstat(entry)), content
    return found


OPERATIONS = {
    "create": write(os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "create exclusively": write(os.O_WRONLY | os.O_CREAT | os.O_EXCL),
    "update": write(os.O_RDWR),
    "read": read,
    "truncate": lambda path, _: os.truncate(path, 2),
    "stat": lambda path, _: describe(os.stat(path)),
    "listdir": lambda path, _: sorted(os.listdir(path)),
    "realpath": lambda path, _: os.path.relpath(os.path.realpath(path)),
    "mkdir": lambda path, _: os.mkdir(path),
    "rmdir": lambda path, _: os.rmdir(path),
    "unlink": lambda path, _: os.unlink(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": os.rename,
    "link": lambda path, other: os.link(path, other, follow_symlinks=False),
    "symlink": lambda path, other: os.symlink(other.replace("..", "."), path),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "utime": lambda path, _: os.utime(path, (5, 5)),
    "fchmod": through_descriptor(lambda descriptor, _: os.fchmod(descriptor, 0o710)),
    "unlinkat": through_descriptor(lambda descriptor, other: os.unlink(other, dir_fd=descriptor)),
    "inside": inside,
}


def attempt(name, path, other):
    try:
        return OPERATIONS[name](path, other)
    except OSError as error:
        return errno.errorcode.get(error.errno, "refused")


if __name__ == "__main__":
    for line in sys.stdin:
        root, steps = json.loads(line)
        os.chdir(root)
        print(json.dumps([(attempt(*step), walk(".")) for step in steps]), flush=True)
