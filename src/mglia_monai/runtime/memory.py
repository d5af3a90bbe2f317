"""The memory that this process can still allocate."""

import os
import re
from contextlib import suppress
from pathlib import Path

_MEMINFO_PATH = Path("/proc/meminfo")
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

_DEFAULT_AVAILABLE_BYTES = 8 * 2**30


def get_available_memory_bytes() -> int:
    """Return the host's available memory, or less if a container or a batch scheduler sets a cgroup limit."""
    return min([_read_host_available_bytes(), *_list_cgroup_available_bytes()])


def _read_host_available_bytes() -> int:
    with suppress(OSError, KeyError):
        return _read_counters(_MEMINFO_PATH)["MemAvailable"] * 1024
    with suppress(AttributeError, ValueError):  # macOS reports only the total, and Windows has no `sysconf`.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return _DEFAULT_AVAILABLE_BYTES


def _list_cgroup_available_bytes() -> list[int]:
    """Return each enclosing cgroup's limit minus its anonymous memory. The page cache is reclaimable."""
    try:
        memberships = re.findall(r"(?m)^\d+:(memory|):/(.*)$", _CGROUP_MEMBERSHIP_PATH.read_text())
    except OSError:
        return []
    available_bytes = []
    for controller, group in memberships:  # `controller` is empty in cgroup v2.
        limit_name = "memory.limit_in_bytes" if controller else "memory.max"
        usage_key = "total_rss" if controller else "anon"
        for ancestor in (Path(group), *Path(group).parents):
            directory = _CGROUP_ROOT / controller / ancestor
            with suppress(OSError, ValueError):  # A group without a limit has no file, or the value "max".
                limit_bytes = int((directory / limit_name).read_text())
                available_bytes.append(limit_bytes - _read_counters(directory / "memory.stat").get(usage_key, 0))
    return available_bytes


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(?m)^(\w+):? +(\d+)", path.read_text())}
