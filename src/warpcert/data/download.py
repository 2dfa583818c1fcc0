"""Named datasets and archives."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

from warpcert.data.cache import cache_folder, sha256_of
from warpcert.data.limits import MAX_BYTES
from warpcert.errors import WarpcertError, blame, first_line, look_up
from warpcert.progress import Progress


class Download(NamedTuple):
    url: str
    sha256: str


DOWNLOADS = {
    "modelnet40": Download(
        "https://huggingface.co/datasets/Msun/modelnet40/resolve/main/modelnet40_ply_hdf5_2048.zip",
        "f01b8189281fae5790e39deb9f3eca86e446b771bdc665c6ad05f28d039b20e7",
    )
}


class _Bar:
    """A progress bar with the interface that pooch expects."""

    total = 0

    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def update(self, done: int) -> None:
        self.progress.advance(done, total=self.total)

    def reset(self) -> None: ...

    def close(self) -> None: ...


def fetch(name: str) -> Path:
    """The folder of a named dataset, downloaded and checked if the cache does not have it."""
    url, sha256 = look_up("dataset", name.lower(), DOWNLOADS)
    if (folder := cache_folder() / "unpacked" / sha256).is_dir():
        return folder
    import pooch

    archive = cache_folder() / url.rsplit("/", 1)[-1]
    pooch.get_logger().setLevel("ERROR")
    try:
        with Progress(f"Downloading {name}") as progress:
            downloader = pooch.HTTPDownloader(progressbar=_Bar(progress), chunk_size=2**20, timeout=30)
            pooch.retrieve(url, f"sha256:{sha256}", archive.name, archive.parent, downloader=downloader)
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "SHA256" in str(error) else first_line(error)
        raise WarpcertError(f"cannot download {name} ({cause}). Get {url} by hand and put it at {archive}") from error
    return unpack(archive)


def unpack(archive: Path) -> Path:
    """Unpack a zip file into the cache, once for each content."""
    with blame(archive):
        folder = cache_folder() / "unpacked" / sha256_of(archive)
        if folder.is_dir():
            return folder
        with zipfile.ZipFile(archive) as contents:
            for member in contents.namelist():
                if not (folder / member.replace("\\", "/")).resolve().is_relative_to(folder.resolve()):
                    raise WarpcertError(f"the archive has a path outside its folder: {member}")
            if sum(member.file_size for member in contents.infolist()) > 4 * MAX_BYTES:
                raise WarpcertError(f"it unpacks to over the limit of {4 * MAX_BYTES // 2**30} GiB")
            # The folder appears whole or not at all, even when several jobs unpack at once.
            partial = _new_folder_in(folder.parent)
            try:
                contents.extractall(partial)
                partial.chmod(0o755)
                partial.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def _new_folder_in(parent: Path) -> Path:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(dir=parent))
    except OSError as error:
        raise WarpcertError(f"cannot unpack it into {parent}; set WARPCERT_CACHE to a writable folder") from error
