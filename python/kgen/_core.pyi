from contextvars import ContextVar
from typing import Any

version: str
block_options: ContextVar[Options]

class CompileError(Exception):
    line: int
    column: int

class ToolchainError(RuntimeError): ...

class Options:
    def __init__(
        self,
        target: str | None = None,
        config: str | None = None,
        tf32: bool | None = None,
        batch_invariant: bool | None = None,
        fp8_fast_accumulate: bool | None = None,
        sm_margin: int | None = None,
    ) -> None: ...
    def over(self, outer: Options, /) -> Options: ...

class Kernel:
    key: str
    source: str
    binary: bytes
    registers: int
    shared_bytes: int
    spill_bytes: int
    _scratch_bytes: int
    _log: str

class Plan:
    config: str
    ir: str
    kernels: list[Kernel]

class Op:
    _name: str
    # The name, "tensor", "scalar" or "fn", whether it is inout, and whether it is optional.
    _parameters: list[tuple[str, str, bool, bool]]
    _results: list[str]
    def __init__(self, base: Op, options: Options, /) -> None: ...
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...
    def _example(
        self, sizes: dict[str, list[int]], types: dict[str, str], /
    ) -> tuple[dict[str, tuple[tuple[int, ...], str]], dict[str, int | str]]: ...
    def _gradient(self, wrt: tuple[str, ...], saved: tuple[str, ...], /) -> Op: ...
    def _compile(self, arguments: tuple[Any, ...], keywords: dict[str, Any], /) -> Plan: ...
    def _reference(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any], /
    ) -> tuple[list[Any], dict[str, Any]]: ...

class CacheStats:
    compiles: int
    disk_hits: int
    memory_hits: int

class Device:
    model: str
    target: str
    multiprocessors: int
    l2_bytes: int

class DeviceArray:
    shape: tuple[int, ...]
    dtype: str
    def numpy(self) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object: ...

class Recording:
    def __init__(self, device: Device, /) -> None: ...
    def __enter__(self) -> Recording: ...
    def __exit__(self, *error: object) -> None: ...
    def replay(self) -> float: ...

def parse(text: bytes, path: bytes, import_folders: list[bytes], /) -> list[Op]: ...
def gpu(index: int = 0) -> Device: ...
def upload(device: Device, dense: Any, /) -> DeviceArray: ...
def cache_stats() -> CacheStats: ...
def library_folders() -> list[str]: ...
def set_library_folders(folders: list[str], /) -> None: ...
def reset() -> None: ...
