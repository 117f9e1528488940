"""Builds the test machine's disk, a small Debian of this machine's release, and keeps it in `target/vm`.

Run as a program, it only builds the image.
"""

import hashlib
import os
import platform
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = (ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "vm").resolve()
CUSTOMIZE = Path(__file__).with_name("customize")

INSTALLED = """
    linux-image-cloud-amd64 tiny-initramfs kmod systemd-sysv dbus dbus-user-session udev libpam-systemd
    openssh-server podman crun uidmap slirp4netns fuse-overlayfs busybox-static
    ca-certificates iproute2 openssl procps
""".split()  # noqa: SIM905
# The guest reaches no mirror. These wait in a repository on its disk, for a test to `apt install`.
AVAILABLE = ["apparmor", "docker.io", "etcd-client", "etcd-server"]

# Under fakeroot, so that files keep their owners whoever builds the disk.
MAKE_DISK = """
    mkdir root
    tar --extract --numeric-owner --directory root
    cp root/boot/vmlinuz-* kernel
    cp root/boot/initrd initrd
    mke2fs -q -t ext4 -d root disk 4G
    rm -rf root
"""


def _output(*command: str) -> str:
    return subprocess.check_output(command, text=True)


def _mirror(release: str) -> str:
    """The one from which this machine takes the release."""
    query = ["--no-release-info", "--format=$(REPO_URI)", f"Release: {release}", "Component: main"]
    mirrors = _output("apt-get", "indextargets", *query).split()
    if not mirrors:
        raise RuntimeError(f"apt has no mirror of {release}; the test machine is built on Debian")
    return mirrors[0]


def _apt_options() -> list[str]:
    """How this machine reaches that mirror."""
    names = [f"Acquire::{name}" for name in ("http", "https", "Check-Date", "Check-Valid-Until")]
    return [f"--aptopt={line}" for line in _output("apt-config", "dump", "--no-empty", *names).splitlines()]


def build() -> Path:
    """A folder with `kernel`, `initrd`, `disk` and the SSH key `key`, made again if its recipe changes."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    recipe = repr((release, INSTALLED, AVAILABLE, MAKE_DISK, CUSTOMIZE.read_text()))
    image = CACHE / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if image.exists():
        return image
    shutil.rmtree(CACHE, ignore_errors=True)
    partial = CACHE / "partial"
    partial.mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", partial / "key"], check=True)
    bootstrap = [
        "mmdebstrap",
        "--variant=minbase",
        "--format=tar",
        f"--include={','.join(INSTALLED)}",
        *_apt_options(),
        f"--customize-hook=upload '{partial}/key.pub' /etc/ssh/authorized_keys",
        f"--customize-hook=upload '{CUSTOMIZE}' /tmp/customize",
        f'--customize-hook=chroot "$1" sh /tmp/customize {" ".join(AVAILABLE)}',
        release,
        "-",
        f"deb {_mirror(release)} {release} main",
    ]
    env = {**os.environ, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    with subprocess.Popen(bootstrap, stdout=subprocess.PIPE, env=env) as archive:
        disk = subprocess.run(
            ["fakeroot", "sh", "-ec", MAKE_DISK], stdin=archive.stdout, cwd=partial, env=env
        )
    if archive.returncode or disk.returncode:
        raise RuntimeError("the test machine's image was not built; the output above says why")
    return partial.rename(image)


if __name__ == "__main__":
    print(build())
