"""Run with `lit test/lit`. `--param tools=DIR:DIR` or KGEN_TOOLS says where kgen-opt, FileCheck and
`not` are; build/dev/bin, Debian's LLVM and PATH are tried after that."""

import os
import shutil
import sys

import lit.formats

config, lit_config = globals()["config"], globals()["lit_config"]
here = os.path.dirname(os.path.abspath(__file__))
root = os.path.dirname(os.path.dirname(here))

given = lit_config.params.get("tools") or os.environ.get("KGEN_TOOLS", "")
folders = [os.path.abspath(folder) for folder in given.split(os.pathsep) if folder]
folders += [os.path.join(root, "build", "dev", "bin"), "/usr/lib/llvm-22/bin", os.environ["PATH"]]
path = os.pathsep.join(folders)
for tool in ("kgen-opt", "FileCheck", "not", "split-file"):
    if not shutil.which(tool, path=path):
        lit_config.fatal(f"cannot find {tool} in {path}")

config.name = "kgen"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".kg"]
config.excludes = ["Inputs"]
config.test_source_root = here
config.test_exec_root = lit_config.params.get("output") or os.path.join(root, "build", "lit")
config.environment["PATH"] = path
config.substitutions += [
    ("%library", os.path.join(root, "python", "kgen", "library")),
    ("%python", sys.executable),
]
