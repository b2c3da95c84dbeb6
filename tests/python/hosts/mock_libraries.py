"""Small shared libraries that stand in for other software. A rank loads one with ctypes."""

import subprocess


def build_library(path, source):
    """Whoever later opens a library of `path`'s name in that process gets this one."""
    command = ["c++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True, timeout=300)
    return str(path)
