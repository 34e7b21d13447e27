"""Path checks, atomic writes and directory locks, so that no existing file and no result is lost."""

import errno
import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from sb3_nr._utils.errors import InputError

_MAX_STEM_LENGTH = 40  # keeps a temporary file's name within the limit of the file system
_RANDOM_SUFFIX_LENGTH = 8  # hexadecimal digits
_LOCK_FILE = ".sb3-nr.lock"
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_relative_path(path: str | os.PathLike[str], start: str | os.PathLike[str] = ".") -> Path:
    """Return a relative path, or the absolute one where there is none, as between Windows drives.

    :param path: The target.
    :param start: The directory to which the result is relative.
    """
    try:
        return Path(os.path.relpath(path, start))
    except ValueError:
        return Path(os.path.abspath(path))


def path_exists(path: Path) -> bool:
    """Return whether a path exists. Unlike `Path.exists`, raise an InputError if permission to check it is denied.

    :param path: The path.
    """
    try:
        path.stat()
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except OSError, ValueError:
        return False
    return True


def check_writable(path: str | os.PathLike[str], is_directory: bool = False) -> None:
    """Raise an InputError if an output path is not writable. Call it before the work whose result goes there.

    :param path: The output path. Missing directories are created.
    :param is_directory: Whether `path` is a directory to write into, and not a file.
    """
    target = Path(os.path.realpath(path))
    directory = target if is_directory else target.parent
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as probe:
            probe.write(b"0")  # fails on a full disk
        if not is_directory:
            with suppress(FileNotFoundError):
                target.open("r+b").close()
    except FileExistsError as error:
        file_name = Path(error.filename).name
        raise InputError(f"{path}: cannot write there: {file_name} is a file, not a directory") from error
    except OSError as error:
        raise InputError(f"{path}: cannot write there: {error.strerror}") from error


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block ends without an error.

    :param path: The file to write. Missing directories are created.
    """
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    random_suffix = uuid.uuid4().hex[:_RANDOM_SUFFIX_LENGTH]
    temporary_path = target.with_name(f".{target.stem[:_MAX_STEM_LENGTH]}.{random_suffix}{target.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(target)
    except OSError as error:
        # Report the user's path in place of the temporary one.
        if error.errno and str(error.filename or temporary_path) == str(temporary_path):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def name_path_on_full_disk(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add a path to the error of a full disk or quota. A failed `write` or `close` names no file by itself.

    :param path: The file or directory to which the block writes.
    """
    try:
        yield
    except OSError as error:
        if error.errno in _NO_SPACE_ERRNOS and error.filename is None:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def lock_directory(directory: str | os.PathLike[str]) -> AbstractContextManager[Any]:
    """Return a context manager that waits for exclusive access to an output directory. It is not reentrant.

    :param directory: The directory. The lock is released if its holder is killed.
    """
    from filelock import FileLock  # slow to import

    return FileLock(Path(directory, _LOCK_FILE))


def link_or_copy(source: Path, target: Path) -> None:
    """Create a hard link to a file, or a copy where the file system cannot link it.

    :param source: The existing file.
    :param target: The new file.
    """
    try:
        target.hardlink_to(source)
    except OSError:
        source.copy(target)
