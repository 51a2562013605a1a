"""Output files: an exclusive lock against concurrent writers, and atomic replacement."""

import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from minigpt.errors import InputError


def resolve_symlink(path: Path) -> Path:
    """Return a symlink's target, so that a write replaces the target and keeps the link."""
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _append_suffix(path: Path, suffix: str) -> Path:
    target = resolve_symlink(path)
    return target.with_name(f"{target.name}.{suffix}")


def get_unfinished_path(path: Path) -> Path:
    """Return the file that a training run saves to until it finishes and replaces `path`."""
    return _append_suffix(path, "unfinished")


def rename_with_suffix(path: Path) -> Path:
    """Rename the file with the first unused suffix of -1, -2, ..., and return the new path."""
    names = (path.with_name(f"{path.name}-{n}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


@contextmanager
def _convert_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError("out_unwritable", path=path, reason=error.strerror) from None


def _check_output_path(path: Path, overwrite: bool, input_paths: Sequence[Path | None]) -> None:
    for candidate in filter(Path.exists, (path, get_unfinished_path(path))):
        if any(input_path and candidate.samefile(input_path) for input_path in input_paths):
            raise InputError("out_is_input", path=candidate)
        if not overwrite:
            raise InputError("out_exists", path=candidate)
    probe = _append_suffix(get_unfinished_path(path), "minigpt-saving")  # the longest name used
    probe.touch()
    probe.unlink()


@contextmanager
def lock_output_file(
    path: Path, overwrite: bool, input_paths: Sequence[Path | None] = ()
) -> Iterator[None]:
    """Lock `path` against other commands. Raises on entry, before any work, if it is unwritable.

    The lock is held by the operating system, so it is released when the process is killed.
    """
    from filelock import FileLock, Timeout  # imported lazily: loading a model needs no lock

    with _convert_write_errors(path):
        if path.exists() and not path.is_file():
            raise InputError("out_directory", path=path)
        resolve_symlink(path).parent.stat()  # filelock would create a missing directory
        lock = FileLock(lock_file := _append_suffix(path, "minigpt-lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise InputError("out_in_use", path=path) from None
    try:
        with _convert_write_errors(path):
            _check_output_path(path, overwrite, input_paths)
        yield
    finally:
        with suppress(OSError):  # fails on Windows, where filelock deletes the file itself
            lock_file.unlink()
        lock.release()


def _copy_permissions(old_stat: os.stat_result, path: Path) -> None:
    """Best effort: some file systems, such as FAT, have neither owners nor modes."""
    changes = [(-1, old_stat.st_gid), (old_stat.st_uid, -1)]  # -1 leaves that id unchanged
    for owner, group in changes if hasattr(os, "chown") else []:
        with suppress(OSError):
            os.chown(path, owner, group)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old_stat.st_mode))


def write_atomically(path: Path, data: bytes, permissions_from: Path | None = None) -> None:
    """Write a temporary file, then rename it: a kill or a full disk leaves the old file intact.

    The new file gets the permissions of the old file or, without one, of `permissions_from`.
    """
    temp_path = _append_suffix(path, "minigpt-saving")
    old_stat = next((p.stat() for p in (path, permissions_from) if p and p.exists()), None)
    try:
        with _convert_write_errors(path):
            temp_path.unlink(missing_ok=True)  # left over if a previous write was killed
            temp_path.touch(0o600 if old_stat else 0o666, exist_ok=False)
            with temp_path.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if old_stat:
                _copy_permissions(old_stat, temp_path)
            temp_path.replace(resolve_symlink(path))
    finally:
        with suppress(OSError):
            temp_path.unlink()
